"""The configs, runs and checkpoints that lie around the working directory."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from tui_trainer.dashboard.lines import Line, Span, gap, joined, tail
from tui_trainer.dashboard.session import Run
from tui_trainer.dashboard.widgets.bars import STATE_ROLES
from tui_trainer.dashboard.widgets.table import Column
from tui_trainer.errors import Refusal
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import FolderReader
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
    """Run folders and YAML files, nearest first."""
    queue = [(root, 0)]
    for directory, depth in islice(queue, _MOST_FOLDERS):
        try:
            with os.scandir(directory) as found:
                entries = sorted(islice(found, _MOST_ENTRIES), key=lambda entry: entry.name)
            if RunFolder(directory).holds_run():
                yield directory
                continue
            for entry in entries:
                if entry.name.startswith((".", "__")) or entry.name in ("site-packages", "node_modules"):
                    continue
                if entry.name.endswith(CONFIG_ENDINGS) and entry.is_file():
                    yield Path(entry.path)
                elif depth < _DEPTH and entry.is_dir():
                    queue.append((Path(entry.path), depth + 1))
        except OSError:
            continue


def configs() -> list[Path]:
    return [
        path for path in _walk(Path.cwd()) if path.suffix in CONFIG_ENDINGS and _looks_like_a_config(path)
    ]


def _looks_like_a_config(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _CONFIG_KEY.search(file.read(1 << 16)) is not None
    except OSError:
        return False


def runs(also: Sequence[RunFolder] = (), beside: RunFolder | None = None) -> list[Run]:
    """Live ones first, then the newest. Those that cannot be read are left out."""
    roots = [Path.cwd(), *([beside.path.parent] if beside else [])]
    folders = [RunFolder(path) for root in roots for path in _walk(root) if path.is_dir()]
    found = []
    for folder in dict.fromkeys([*also, *folders]):
        with contextlib.suppress(Refusal, OSError):
            run = Run(FolderReader(folder))
            run.status = run.reader.status()
            found.append(run)
    return sorted(found, key=lambda run: (not run.status.live, 0 if run.status.live else -run.status.updated))


def run_cells(run: Run) -> list[Line]:
    status, best = run.status, run.status.best
    return [
        [Span(tail(str(run.folder), 40))],
        [Span(status.state, STATE_ROLES[status.state])],
        [Span(f"{status.step:,}"), Span(f"/{status.total_steps:,}" if status.total_steps else "", "muted")],
        [Span(number(best.value)), Span(f" {tail(best.name, 20)}", "muted")] if best else [],
    ]


def checkpoint_columns(status: Status) -> list[Column]:
    return [Column("step", True), Column("epoch", True), Column(tail(status.monitor or "", 20), True, 1)]


def checkpoint_cells(info: CheckpointInfo) -> list[Line]:
    return [[Span(f"{info.step:,}", "bold")], [Span(f"{info.epoch:,}")], [Span(number(info.value))]]


def checkpoint_tags(info: CheckpointInfo, status: Status) -> Line:
    tags = (
        (info.step == status.checkpoint_step, "last", "accent"),
        (status.best is not None and info.step == status.best.step, "★ best", "good"),
        (info.pinned, "pinned", "curve2"),
        (not info.healthy, "unhealthy", "bad"),
    )
    return joined(([Span(text, role)] for applies, text, role in tags if applies), gap(2))


def completions(text: str) -> list[Path]:
    """For a typed path: the configs, checkpoints and runs that it names, begins, or holds."""
    try:
        path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  # Path's raises for an unknown user
        directory, start = (path, "") if path.is_dir() else (path.parent, path.name)
        near = sorted(
            entry for entry in islice(directory.iterdir(), _MOST_ENTRIES) if entry.name.startswith(start)
        )
        return [entry for entry in dict.fromkeys([path, *near]) if _can_be_opened(entry)]
    except (OSError, ValueError):
        return []


def _can_be_opened(path: Path) -> bool:
    if path == (around := RunFolder(path.parent)).model and around.holds_run():
        return False  # bare weights, from which no run can go on
    return RunFolder(path).holds_run() or (path.suffix in (*CONFIG_ENDINGS, ".pt") and path.is_file())
