"""What the start screen lists, kept up to date. It outlasts the screen, so a look at a run loses no place."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.data.glance import small_curve
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.listing import Listed, differences, has_value, in_order
from tui_trainer.run.read.reader import FolderReader
from tui_trainer.run.read.sources import reader_of
from tui_trainer.run.read.sweep import SweepReader, is_sweep
from tui_trainer.run.read.tensorboard.folders import TensorBoardFolder, owner_of

Entry = Listed | Path | None  # a run, a config, or the demo

_SURVEY_SHARE = 0.01  # of a core, so the more folders there are, the later a new run appears
_SETTLED_SECONDS = 2.0  # a second change this soon after the first may leave a folder's time as it was


class Glance(NamedTuple):
    """What is worked out only for the rows in sight."""

    at: Listed | None = None
    progress: str = ""
    curve: str = ""


class Home:
    """`look`, `look_at_foreign` and `glance_at` read the disk, and are for a thread."""

    def __init__(self) -> None:
        self.entries: list[Entry] = [None]
        self.runs: list[Listed] = []
        self.differences: dict[RunFolder, dict[str, Any]] = {}
        self.glances: dict[RunFolder, Glance] = {}
        self.sort, self.filter = "", ""
        self.marked: list[RunFolder] = []
        self.cursor = 0
        self._found = catalog.Found([], [], [])
        self._configs: list[Path] = []
        self._ours: dict[str, tuple[float | None, Listed]] = {}  # each with the time of its folder
        self._foreign: list[Listed] = []
        self._sweeps: dict[RunFolder, SweepReader] = {}
        self._owner_of = cache(owner_of)
        self._next_survey = 0.0
        self._foreign_is_due = False
        self._looking = threading.Lock()

    def look(self, *, everywhere: bool = False) -> bool:
        """Reads the live runs again, and now and then all that is new or has changed. True if any has."""
        with self._looking:
            before = self._configs, self._ours
            if everywhere or time.monotonic() >= self._next_survey:
                self._survey()
            else:
                live = [path for path, (_, run) in self._ours.items() if run.status.live]
                self._ours = self._ours | self._read(live)
            return self._take_in((self._configs, self._ours) != before)

    def _survey(self) -> None:
        began, was_empty = time.thread_time(), not self._ours
        self._found, self._foreign_is_due = catalog.walk(Path.cwd()), True
        self._configs, self._ours = list(catalog.configs(self._found)), self._read(self._found.runs)
        cost = 0 if was_empty else time.thread_time() - began  # only the first one reads every run
        self._next_survey = time.monotonic() + cost / _SURVEY_SHARE

    def _read(self, paths: Iterable[str]) -> dict[str, tuple[float | None, Listed]]:
        """A status, a config or tags are written by renaming, which changes the time of the folder."""
        found, now = {}, time.time()
        for path in paths:
            with contextlib.suppress(Refusal, OSError):
                changed, (seen, run) = os.stat(path).st_mtime, self._ours.get(path, (None, None))  # noqa: PTH116
                if run is None or run.status.live or changed != seen:
                    reader = (
                        run.reader if run is not None and run.status.live else None
                    )  # it times heartbeats
                    run = Listed.read(reader or FolderReader(RunFolder(Path(path))))
                found[path] = changed if abs(now - changed) > _SETTLED_SECONDS else None, run
        return found

    def look_at_foreign(self) -> bool:
        """Apart from `look`, since TensorBoard's library is slow to load. Their events are not read."""
        with self._looking, contextlib.suppress(Refusal):  # without the extra
            if self._foreign_is_due:
                began, before, self._foreign_is_due = time.thread_time(), self._foreign, False
                owners = dict.fromkeys(map(self._owner_of, self._found.with_events))
                readers = [reader_of(TensorBoardFolder(path)) for path in owners]
                self._foreign = [Listed(reader, reader.status()) for reader in readers]
                self._next_survey += (time.thread_time() - began) / _SURVEY_SHARE if before else 0
                now, then = (
                    [(run.folder, run.status.state) for run in runs] for runs in (self._foreign, before)
                )
                return self._take_in(now != then)
        return False

    def _take_in(self, has_changed: bool) -> bool:
        if has_changed:
            runs = [*(run for _, run in self._ours.values()), *self._foreign]
            runs.sort(key=lambda run: catalog.live_then_newest(run.status))
            if [(run.shown, run.config) for run in runs] != [(run.shown, run.config) for run in self.runs]:
                self.differences = differences(runs)
            self.runs = runs
        return has_changed

    def glance_at(self, in_sight: Iterable[Listed]) -> None:
        for run in in_sight:
            try:
                self.glances[run.folder] = Glance(run, *self._progress_and_curve(run))
            except (Refusal, OSError):
                self.glances[run.folder] = Glance(run)

    def _progress_and_curve(self, run: Listed) -> tuple[str, str]:
        """A sweep has its best trial's curve, and a cross-validation that of the fold under way."""
        folder, members, step, total = run.folder, run.status.members, run.status.step, run.status.total_steps
        if is_sweep(folder):
            sweep = self._sweeps.setdefault(folder, SweepReader(folder)).read()
            folder = next(
                (trial.folder for trial in (sweep.best, *sweep.trials) if trial and trial.step), folder
            )
            return f"{int(100 * catalog.share_of_sweep(sweep))}%", small_curve(
                (folder.members() or [folder])[0]
            )
        if members is not None and members.current in members.numbers:
            folder = folder.member(members.kind, members.current)
            step += members.numbers.index(members.current) * (total or 0)
            total = total and total * len(members.numbers)
        return catalog.progress(step, total), small_curve(folder)

    def arrange(self) -> None:
        """Makes `entries` anew."""
        words = self.filter.split()
        runs = [run for run in self.runs if all(_matches(run, word) for word in words)]
        configs = [path for path in self._configs if all(word in catalog.shown(path) for word in words)]
        self.entries = [
            *([] if words else [None]),
            *configs,
            *(in_order(runs, self.sort) if self.sort else runs),
        ]
        if self.marked:
            there = {run.folder for run in self.runs}
            self.marked = [folder for folder in self.marked if folder in there]


def _matches(run: Listed, word: str) -> bool:
    name, is_pair, typed = word.partition("=")
    if is_pair and has_value(run, name, typed):
        return True
    return any(word.lower() in text.lower() for text in (run.shown, run.status.state, *run.tags))
