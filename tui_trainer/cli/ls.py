"""`ls`: a table of runs."""

import difflib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tui_trainer.cli.output import complain, one_line, show, table
from tui_trainer.cli.status import as_object, print_json
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.folder import find_runs
from tui_trainer.run.read.listing import COLUMNS, Listed, differences, has_value, in_order, names_in
from tui_trainer.run.read.reader import FolderReader, settled_statuses
from tui_trainer.run.read.sources import tensorboard_reader
from tui_trainer.run.read.tensorboard.folders import find_folders

_KEYS_SHOWN = 8


def ls_command(
    directory: Path | None, sort: str | None, where: Sequence[str], tags: Sequence[str], *, as_json: bool
) -> int:
    if directory is not None and not directory.expanduser().is_dir():
        raise Refusal(f"{directory} is not a folder")
    if malformed := [words for words in where if "=" not in words]:
        raise Refusal(f"--where takes KEY=VALUE, and not {malformed[0]}")
    wanted = [words.split("=", 1) for words in where]
    everyone = _read((directory or Path("runs")).expanduser())
    for name in [*(key for key, _ in wanted), *([] if sort is None else [sort.removeprefix("-")])]:
        _require_known(name, everyone)
    runs = [
        run for run in everyone if set(tags) <= set(run.tags) and all(has_value(run, *one) for one in wanted)
    ]
    runs = runs if sort is None else in_order(runs, sort)
    differs = differences(runs)
    if as_json:
        print_json(
            [
                as_object(run.folder, run.status) | {"tags": run.tags, "differs": differs[run.folder]}
                for run in runs
            ]
        )
    elif runs:
        rows = [_row(run, sort and sort.removeprefix("-"), differs[run.folder]) for run in runs]
        titles = [title for title in rows[0] if title != "TAGS" or any(run.tags for run in runs)]
        show("\n".join(table([titles, *([one_line(str(row[title])) for title in titles] for row in rows)])))
    elif everyone:
        show(f"no match among {text.plural(len(everyone), 'run')} in {directory or 'runs'}")
    else:
        show(f"no runs in {directory or 'runs'}")
    return 0


def _read(root: Path) -> list[Listed]:
    runs, readers = [], []
    for reader in map(FolderReader, find_runs(root)):
        try:
            runs.append(Listed.read(reader))
            readers.append(reader)
        except Refusal as refusal:
            complain(f"warning: {refusal}")
    for run, status in zip(runs, settled_statuses(readers, [run.status for run in runs]), strict=True):
        run.status = status
    try:
        theirs = [tensorboard_reader(folder).read_all() for folder in find_folders(root)]
        runs += [Listed(reader, reader.status()) for reader in theirs]
    except Refusal as refusal:
        complain(f"warning: {refusal}")
    return runs


def _require_known(name: str, runs: Sequence[Listed]) -> None:
    """A misspelt name would pass for a search that found nothing."""
    if runs and all(run.value(name) is None for run in runs) and name not in (known := names_in(runs)):
        near = difflib.get_close_matches(name, known, 1) or [key for key in known if key.endswith(f".{name}")]
        advice = (
            f"Did you mean {near[0]}?" if near else f"Give a config key, a metric, or {', '.join(COLUMNS)}."
        )
        raise Refusal(f"no run has {name!r}. {advice}")


def _row(run: Listed, sort: str | None, differs: dict[str, Any]) -> dict[str, object]:
    status = run.status
    row: dict[str, object] = {
        "RUN": run.folder,
        "STATE": status.shown_state,
        "STEP": status.step,
        "EPOCH": "-" if run.folder.foreign or status.watched or run.is_sweep else status.epoch,
        "BEST": _best(run),
        "TIME": text.duration(status.seconds),
    }
    if sort == "created":
        row["CREATED"] = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.created)) if run.created else "-"
    elif sort and sort not in COLUMNS:
        value = run.value(sort)
        row[one_line(sort)] = text.spell(sort, value) if value is None or sort in status.metrics else value
    pairs = [f"{key}={'null' if value is None else value}" for key, value in differs.items() if key != "tags"]
    more = [f"(+{len(pairs) - _KEYS_SHOWN})"] if len(pairs) > _KEYS_SHOWN else []
    return row | {"TAGS": ",".join(run.tags), "DIFFERS IN": " ".join(pairs[:_KEYS_SHOWN] + more)}


def _best(run: Listed) -> str:
    if run.score is None:
        return "-"
    name, value = run.score
    member = None if name.startswith("mean/") else run.status.member
    return f"{name} {text.number(value)}" + (f" in {member}" if member else "")
