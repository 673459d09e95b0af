"""The configs, runs and checkpoints that lie around the working directory, and their rows in a table."""

import contextlib
import math
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tui_trainer.dashboard.lines import Span, gap, joined, muted, tail
from tui_trainer.dashboard.session import Run
from tui_trainer.dashboard.theme import STATE_ROLES
from tui_trainer.dashboard.widgets import Column, Row
from tui_trainer.errors import Refusal
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.folder import IDENTITY_FILE, RunFolder, is_event_file
from tui_trainer.run.read.sources import reader_of
from tui_trainer.run.read.sweep import Sweep
from tui_trainer.run.read.tensorboard.folders import TensorBoardFolder, owner_of
from tui_trainer.run.status import Status
from tui_trainer.run.text import number

CONFIG_ENDINGS = (".yaml", ".yml")
RUN_COLUMNS = (Column("run", least=16), Column("state"), Column("step", True, 2), Column("best", need=1))

_MOST_FOLDERS = 3000  # the working directory may be a home, or hold a data set of a million files
_MOST_ENTRIES = 2000
_DEPTH = 4
_CONFIG_KEY = re.compile(rb"^(extends|model|data)\s*:", re.MULTILINE)


def shown(path: Path) -> str:
    return str(RunFolder(path.absolute()))


class Found(NamedTuple):
    runs: list[str]  # as text: making a thousand paths would take longer than finding them
    yaml_files: list[Path]
    with_events: list[Path]  # folders of TensorBoard's event files


def walk(root: Path) -> Found:
    """Nearest first. All of `runs` is looked through, and of the rest as much as is quickly done."""
    found, queue, allowance = Found([], [], []), deque([(str(root), 0, False)]), _MOST_FOLDERS
    while queue:
        directory, depth, is_in_runs = queue.popleft()
        if os.path.isfile(f"{directory}/{IDENTITY_FILE}"):  # noqa: PTH113
            found.runs.append(directory)
        elif is_in_runs or (allowance := allowance - 1) >= 0:
            with contextlib.suppress(OSError), os.scandir(directory) as entries:
                listed = sorted(
                    islice(entries, None if is_in_runs else _MOST_ENTRIES), key=attrgetter("name")
                )
                for entry in listed:
                    if entry.name.startswith((".", "__")) or entry.name in ("site-packages", "node_modules"):
                        continue
                    if entry.is_dir():
                        if depth < _DEPTH:
                            queue.append(
                                (entry.path, depth + 1, is_in_runs or (depth, entry.name) == (0, "runs"))
                            )
                    elif entry.name.endswith(CONFIG_ENDINGS) and entry.is_file():
                        found.yaml_files.append(Path(entry.path))
                    elif is_event_file(entry) and found.with_events[-1:] != [Path(directory)]:
                        found.with_events.append(Path(directory))
    return found


def configs(found: Found) -> Iterator[Path]:
    for path in found.yaml_files:
        with contextlib.suppress(OSError), path.open("rb") as file:
            if _CONFIG_KEY.search(file.read(1 << 16)):
                yield path


def runs(also: Sequence[RunFolder] = (), beside: RunFolder | None = None) -> list[Run]:
    """Those that cannot be read are left out."""
    walks = [walk(root) for root in (Path.cwd(), *([beside.path.parent] if beside else []))]
    folders = [RunFolder(Path(path)) for one in walks for path in one.runs]
    with contextlib.suppress(Refusal):  # without the extra
        folders += [TensorBoardFolder(owner_of(part)) for one in walks for part in one.with_events]
    found = []
    for folder in dict.fromkeys([*also, *folders]):
        with contextlib.suppress(Refusal, OSError):
            run = Run(reader_of(folder))
            run.status = run.reader.status()
            found.append(run)
    return sorted(found, key=lambda run: live_then_newest(run.status))


def live_then_newest(status: Status) -> tuple[bool, float]:
    return not status.live, 0 if status.live else -status.updated


def completions(text: str) -> list[Path]:
    """For a typed path: the configs, checkpoints and runs that it names, begins, or holds."""
    try:
        path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  # Path's raises for an unknown user
        directory, start = (path, "") if path.is_dir() else (path.parent, path.name)
        near = (one for one in islice(directory.iterdir(), _MOST_ENTRIES) if one.name.startswith(start))
        return [one for one in dict.fromkeys([path, *sorted(near)]) if _can_be_opened(one)]
    except (OSError, ValueError):
        return []


def _can_be_opened(path: Path) -> bool:
    if path == (around := RunFolder(path.parent)).model and around.holds_run():
        return False  # bare weights, from which no run can go on
    return RunFolder(path).holds_run() or (path.suffix in (*CONFIG_ENDINGS, ".pt") and path.is_file())


def run_cells(run: Run) -> Row:
    status, best = run.status, run.status.best
    if run.folder.foreign:  # its steps would take reading all of it
        return [
            tail(str(run.folder), 40),
            Span(status.shown_state, STATE_ROLES[status.shown_state]),
            "",
            muted("TensorBoard"),
        ]
    return [
        tail(str(run.folder), 40),
        Span(status.shown_state, STATE_ROLES[status.shown_state]),
        [Span(f"{status.step:,}"), muted(f"/{status.total_steps:,}" if status.total_steps else "")],
        [Span(number(best.value)), muted(f" {tail(best.name, 20)}")] if best else "",
    ]


def progress(step: int, total: int | None) -> str:
    """A run whose length is unknown has its step."""
    return f"{min(100 * step // total, 100)}%" if total else f"{step:,}" if step else ""


def share_of_sweep(sweep: Sweep) -> float:
    shares = (1 if one.is_over else min(one.step / (one.total_steps or math.inf), 1) for one in sweep.trials)
    return sum(shares) / max(sweep.total, 1)


def checkpoint_columns(status: Status) -> list[Column]:
    return [Column("step", True), Column("epoch", True), Column(tail(status.monitor or "", 20), True, 1)]


def checkpoint_cells(info: CheckpointInfo, status: Status, details: Row = ()) -> Row:
    """Those of `checkpoint_columns`, then `details`, and then its tags."""
    tags = (
        (info.step == status.checkpoint_step, "last", "accent"),
        (status.best is not None and info.step == status.best.step, "★ best", "good"),
        (info.pinned, "pinned", "curve2"),
        (not info.healthy, "unhealthy", "bad"),
    )
    tagged = joined((Span(text, role) for applies, text, role in tags if applies), gap(2))
    return [Span(f"{info.step:,}", "bold"), f"{info.epoch:,}", number(info.value), *details, tagged]
