"""The configs, runs and checkpoints that lie around the working directory, and their rows in a table."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from tui_trainer.dashboard.lines import Span, gap, joined, muted, tail
from tui_trainer.dashboard.session import Run
from tui_trainer.dashboard.theme import STATE_ROLES
from tui_trainer.dashboard.widgets import Column, Row
from tui_trainer.errors import Refusal
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.folder import RunFolder, is_event_file
from tui_trainer.run.read.sources import reader_of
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


def _walk(root: Path) -> Iterator[Path]:
    """Run folders, YAML files and TensorBoard's event files, nearest first."""
    queue = [(root, 0)]
    for directory, depth in islice(queue, _MOST_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            if RunFolder(directory).holds_run():
                yield directory
                continue
            for entry in sorted(islice(entries, _MOST_ENTRIES), key=lambda entry: entry.name):
                if entry.name.startswith((".", "__")) or entry.name in ("site-packages", "node_modules"):
                    continue
                if (entry.name.endswith(CONFIG_ENDINGS) and entry.is_file()) or is_event_file(entry):
                    yield Path(entry.path)
                elif depth < _DEPTH and entry.is_dir():
                    queue.append((Path(entry.path), depth + 1))


def configs() -> Iterator[Path]:
    for path in _walk(Path.cwd()):
        with contextlib.suppress(OSError), path.open("rb") as file:  # a run's folder cannot be opened
            if path.suffix in CONFIG_ENDINGS and _CONFIG_KEY.search(file.read(1 << 16)):
                yield path


def runs(also: Sequence[RunFolder] = (), beside: RunFolder | None = None) -> list[Run]:
    """Live ones first, then the newest. Those that cannot be read are left out."""
    roots = [Path.cwd(), *([beside.path.parent] if beside else [])]
    paths = [path for root in roots for path in _walk(root)]
    folders = [RunFolder(path) for path in paths if path.is_dir()]
    with contextlib.suppress(Refusal):  # without the extra
        parts = dict.fromkeys(path.parent for path in paths if is_event_file(path))
        folders += [TensorBoardFolder(owner_of(part)) for part in parts]
    found = []
    for folder in dict.fromkeys([*also, *folders]):
        with contextlib.suppress(Refusal, OSError):
            run = Run(reader_of(folder))
            run.status = run.reader.status()
            found.append(run)
    return sorted(found, key=lambda run: (not run.status.live, 0 if run.status.live else -run.status.updated))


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
            Span(status.state, STATE_ROLES[status.state]),
            "",
            muted("TensorBoard"),
        ]
    return [
        tail(str(run.folder), 40),
        Span(status.state, STATE_ROLES[status.state]),
        [Span(f"{status.step:,}"), muted(f"/{status.total_steps:,}" if status.total_steps else "")],
        [Span(number(best.value)), muted(f" {tail(best.name, 20)}")] if best else "",
    ]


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
