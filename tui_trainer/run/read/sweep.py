"""How a sweep stands: its trials, and the ranking of their settings."""

import contextlib
import os
import statistics
from collections import Counter
from typing import Literal, NamedTuple

from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import Entry, Goal, Ledger, Values, read_ledger, setting_of
from tui_trainer.run.read.reader import FolderReader
from tui_trainer.run.status import STALL_ALERT, Status, read_snapshot

TrialState = Literal[
    "waiting", "running", "paused", "interrupted", "finished", "pruned", "dropped", "diverged", "failed"
]
_STATES: dict[str, TrialState] = {"starting": "running", "lost": "interrupted"}


class Trial(NamedTuple):
    number: int
    folder: RunFolder  # it holds no run until the trial has begun
    values: Values
    state: TrialState = "waiting"
    step: int = 0
    total_steps: int | None = None
    score: float | None = None  # the goal's best value so far; with folds, their mean
    cause: str = ""  # why it ended
    seconds: float = 0.0
    stall: str | None = None  # in words, while it is stalled

    @property
    def shown_state(self) -> str:
        return "stalled" if self.stall else self.state

    @property
    def is_over(self) -> bool:
        return self.state not in ("waiting", "running", "paused", "interrupted")


class Setting(NamedTuple):
    """Finished trials that differ only in their seed."""

    values: Values
    mean: float
    std: float | None  # the sample's, from two trials on
    trials: list[Trial]  # the best first


class Sweep(NamedTuple):
    goal: Goal | None  # None until the first trial has been built
    keys: list[str]
    total: int  # a search has fewer `trials` than this until its end
    trials: list[Trial]
    ranking: list[Setting]  # the best first

    @property
    def best(self) -> Trial | None:
        return self.ranking[0].trials[0] if self.ranking else None

    @property
    def tally(self) -> str:
        """Such as "12 trials: 9 finished, 1 running, 2 waiting"."""
        counts = Counter(trial.state for trial in self.trials)
        counts["waiting"] += self.total - len(self.trials)
        states = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        return f"{self.total} trial{'' if self.total == 1 else 's'}: {states}"


def is_sweep(folder: RunFolder) -> bool:
    return folder.ledger.is_file()


def read_sweep(folder: RunFolder) -> Sweep:
    return SweepReader(folder).read()


class SweepReader:
    """Asked again, it reads only the trials that are live or have changed. It raises `Refusal`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._readers: dict[int, FolderReader] = {}
        self._ended: dict[int, tuple[object, Trial]] = {}

    def read(self, ledger: Ledger | None = None) -> Sweep:
        ledger, path = ledger or read_ledger(self.folder), str(self.folder.path)
        trials = [self._trial(path, *entry, ledger.goal) for entry in enumerate(ledger.trials, 1)]
        total = max(ledger.total, len(trials))
        return Sweep(ledger.goal, list(ledger.axes), total, trials, _rank(trials, ledger.goal))

    def _trial(self, sweep: str, number: int, entry: Entry, goal: Goal | None) -> Trial:
        if number not in self._readers:
            self._readers[number] = FolderReader(self.folder.member("trial", number))
        reader, stamp = self._readers[number], None
        with contextlib.suppress(OSError):
            found = os.stat(f"{sweep}/{reader.folder.last_seen.name}/status.json")  # noqa: PTH116 (speed)
            stamp = found.st_ino, found.st_mtime_ns, goal, entry.verdict
        if stamp is not None and (known := self._ended.get(number)) and known[0] == stamp:
            return known[1]
        trial, status = Trial(number, reader.folder, entry.values), None
        if stamp is not None or reader.folder.holds_run():  # without `status.json`, the journal tells
            with contextlib.suppress(Refusal):  # it is being deleted
                status = reader.status()
        if status is not None:
            state = _STATES.get(status.state, status.state)
            figures = status.step, status.total_steps, _score(reader.folder, status, goal)
            trial = Trial(*trial[:3], state, *figures, status.reason, status.seconds)  # type: ignore[arg-type]
            trial = trial._replace(stall=status.alerts.get(STALL_ALERT))
            if goal and trial.state == "finished" and trial.score is None:
                trial = trial._replace(cause=f"it has no {goal.name} to be ranked by")
        if entry.verdict is not None and not (status and status.live):
            trial = trial._replace(state=entry.verdict, cause=entry.cause)
        if trial.is_over:
            self._ended[number] = stamp, trial
        return trial


def _score(folder: RunFolder, status: Status, goal: Goal | None) -> float | None:
    if goal is None:
        return None
    if (mean := status.metrics.get(f"mean/{goal.name}")) is not None and status.members:
        return mean if abs(mean) < float("inf") else None
    runs = filter(None, map(read_snapshot, folder.members())) if status.members else [status]
    scores = [run.best.value for run in runs if run.best and run.best.name == goal.name]
    return statistics.fmean(scores) if scores else None


def _rank(trials: list[Trial], goal: Goal | None) -> list[Setting]:
    """Of equals, the earlier comes first."""
    sign = -1 if goal and goal.mode == "max" else 1
    repeats: dict[tuple[tuple[str, str], ...], list[Trial]] = {}
    for trial in trials:
        if trial.state == "finished" and trial.score is not None:
            repeats.setdefault(tuple(setting_of(trial.values).items()), []).append(trial)
    settings = []
    for values, alike in repeats.items():
        scores = [trial.score or 0.0 for trial in alike]
        spread = statistics.stdev(scores) if len(scores) > 1 else None
        alike.sort(key=lambda trial: sign * (trial.score or 0.0))
        settings.append(Setting(dict(values), statistics.fmean(scores), spread, alike))
    return sorted(settings, key=lambda setting: sign * setting.mean)
