"""The arguments that several commands share."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tui_trainer.errors import Refusal

_OVERRIDE = re.compile(r"[^=/]+=|~[^/]+$")

Json = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
Ascii = Annotated[bool, Parameter(name="--ascii", help="Draw the dashboard with ASCII characters only.")]
Run = Annotated[Path, Parameter(help="A run folder. For runs/NAME, its newest run.")]
Saved = Annotated[Path, Parameter(help="A run folder, or a checkpoint file.")]
Weights = Annotated[
    str | None,
    Parameter(help="final, best, last, a step, or averaged. By default final, or last before the run's end."),
]
Overrides = Annotated[str, Parameter(help="KEY=VALUE or ~KEY.")]
Words = Annotated[str, Parameter(help="Config files, and overrides as KEY=VALUE or ~KEY. Later ones win.")]


@Parameter(name="*")
@dataclass(kw_only=True)
class TrainFlags:
    headless: Annotated[bool, Parameter(help="Print plain lines in place of the dashboard.")] = False
    run_dir: Annotated[
        Path | None, Parameter(help="Use exactly this folder, and continue the run in it.")
    ] = None
    resume: Annotated[Path | None, Parameter(help="Continue this run or checkpoint.")] = None
    fresh: Annotated[bool, Parameter(help="Start a new run, even if one matches.")] = False
    detach: Annotated[bool, Parameter(help="Train in a background process.")] = False
    ascii: Ascii = False


@Parameter(name="*")
@dataclass(kw_only=True)
class SweepFlags:
    trials: Annotated[int | None, Parameter(help="Let Optuna pick this many trials in all.")] = None
    parallel: Annotated[int, Parameter(help="Run this many at once, sharing out the GPUs or cores.")] = 1
    prune: Annotated[bool, Parameter(help="End trials early that fall behind.")] = False
    run_dir: Annotated[
        Path | None, Parameter(help="Use exactly this folder, and continue the sweep in it.")
    ] = None
    fresh: Annotated[bool, Parameter(help="Start a new sweep, even if one matches.")] = False
    headless: Annotated[bool, Parameter(help="Print a line a trial in place of the dashboard.")] = False
    detach: Annotated[bool, Parameter(help="Train in a background process.")] = False
    ascii: Ascii = False


@Parameter(name="*")
@dataclass(kw_only=True)
class WatchFlags:
    headless: Annotated[bool, Parameter(help="Show the script's output in place of the dashboard.")] = False
    detach: Annotated[bool, Parameter(help="Run it in the background.")] = False
    run_dir: Annotated[Path | None, Parameter(help="Use exactly this folder, which holds no run yet.")] = None
    name: Annotated[str | None, Parameter(help="Of the run; by default the script's.")] = None
    save_every: Annotated[float | None, Parameter(help="Save a checkpoint after this many minutes.")] = None
    ascii: Ascii = False


def mark_command(words: list[str]) -> list[str]:
    """Puts `--` before the command that follows `run` and its flags, whose own flags are not ours."""
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] != "--":
        index += 2 if words[index].replace("_", "-")[2:] in ("run-dir", "name", "save-every") else 1
    is_unmarked = words[:1] == ["run"] and index < len(words) and words[index] != "--"
    return [*words[:index], "--", *words[index:]] if is_unmarked else words


def split_words(words: Sequence[str], *, needs_file: bool = False) -> tuple[list[Path], list[str]]:
    """Config files and overrides. A file may have `=` in its name, as sweeps write them."""
    # os.path answers False for text that cannot be a path, where Path raises.
    overrides = [word for word in words if _OVERRIDE.match(word) and not os.path.isfile(word)]  # noqa: PTH113
    if needs_file and len(overrides) == len(words):
        raise Refusal("give a config file")
    return [Path(word) for word in words if word not in overrides], overrides
