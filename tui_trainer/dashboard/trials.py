"""A sweep's trials as its screen shows them: in order, as curves, and as scores against a swept key."""

import contextlib
import math
import time
from dataclasses import replace

import numpy as np

from tui_trainer.dashboard.chart.draw import Chart, Curve
from tui_trainer.dashboard.chart.scale import Tick
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import LAST, LOW, buckets_of
from tui_trainer.dashboard.lines import Span
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import SEED, Axis, read_ledger
from tui_trainer.run.names import metric_of
from tui_trainer.run.read.reader import FolderReader
from tui_trainer.run.read.sweep import Setting, Sweep, SweepReader, Trial
from tui_trainer.run.text import cropped, rate

BEST, SELECTED = "good", "curve1"  # roles

_MOST_CURVES = 24


class Trials:
    """It outlasts the screen, so a look at one trial loses no place."""

    def __init__(self, folder: RunFolder) -> None:
        self.sweep = Sweep(None, [], 0, [], [])
        self.ranked: list[Trial] = []
        self.settings: dict[int, Setting] = {}  # of the finished trials, by number
        self.cursor = self.first_key = 0
        self.log: bool | None = None  # unless chosen, it follows from the metric
        self._axes: dict[str, Axis] = {}
        self._reader = SweepReader(folder)
        self._histories: dict[int, dict[RunFolder, History]] = {}  # of each trial, or of its folds
        self._read_for: dict[int, Trial] = {}

    def poll(self) -> None:
        """Raises `Refusal`."""
        ledger = read_ledger(self._reader.folder)
        self.sweep = sweep = self._reader.read(ledger)
        self._axes = ledger.axes
        self.settings = {trial.number: setting for setting in sweep.ranking for trial in setting.trials}
        sign = -1 if sweep.goal and sweep.goal.mode == "max" else 1

        def place(trial: Trial) -> tuple[int, float, float]:
            """A finished trial stands with its other seeds, and one under way by its best so far."""
            is_out = trial.is_over and trial.state != "finished"
            if trial.score is None:
                return 4 if is_out else 3 if trial.state == "waiting" else 1, 0, 0
            setting = self.settings.get(trial.number)
            return 2 if is_out else 0, sign * (setting.mean if setting else trial.score), sign * trial.score

        self.ranked = sorted(sweep.trials, key=place)

    @property
    def keys(self) -> list[str]:
        return sorted(self.sweep.keys, key=lambda key: key == SEED)

    @property
    def best(self) -> Trial | None:
        """Until one has finished, the one that leads."""
        return self.sweep.best or next((trial for trial in self.ranked if trial.score is not None), None)

    @property
    def revision(self) -> object:
        """Changes when a chart may have."""
        read = [history.revision for histories in self._histories.values() for history in histories.values()]
        return read, [(trial.state, trial.score) for trial in self.sweep.trials]

    def read(self, selected: Trial | None, seconds: float) -> bool:
        """Reads the journals of the trials that get a curve, for about this long. True if there is more."""
        live = (trial for trial in self.ranked if trial.state in ("running", "paused"))
        wanted = {one.number: one for one in (selected, self.best, *live, *self.ranked) if one and one.step}
        numbers, deadline = list(wanted)[:_MOST_CURVES], time.monotonic() + seconds
        self._histories = {number: self._histories.get(number, {}) for number in numbers}
        for number, histories in self._histories.items():
            trial = wanted[number]
            if not (histories and trial.is_over and self._read_for.get(number) == trial):
                with contextlib.suppress(Refusal):  # the trial's own dashboard tells why
                    for run in trial.folder.members() or [trial.folder]:
                        histories[run] = histories.get(run) or History(FolderReader(run))
                        if histories[run].read(deadline):
                            return True
                if not any(history.in_doubt for history in histories.values()):
                    self._read_for[number] = trial
        return False

    def curves(self, selected: Trial | None) -> Chart:
        """Of the goal, or of the training loss until a trial has been evaluated."""
        histories = [
            (number, one) for number, of_trial in self._histories.items() for one in of_trial.values()
        ]
        name = self.sweep.goal.name if self.sweep.goal else ""
        name = name if any(name in history.series for _, history in histories) else "train/loss"
        roles, curves, named = self._roles(selected), [], set()
        for number, history in sorted(histories, key=lambda pair: roles.get(pair[0]) != BEST):
            curve = Curve(history.buckets(name), "abandoned", kind="faint")
            if number in roles:
                label = "" if number in named else f"{'★ ' if roles[number] == BEST else ''}trial {number}"
                kind = "exact" if name in history.evaluated else "noisy"
                curve = replace(curve, role=roles[number], label=label, kind=kind)  # type: ignore[arg-type]
                named.add(number)
            curves.append(replace(curve, overlaid=curve.role != BEST))
        end = max((curve.buckets[LAST].max(initial=1) for curve in curves), default=1)
        is_loss = metric_of(name) == "loss" and not any((curve.buckets[LOW] <= 0).any() for curve in curves)
        return Chart(name, curves, (0, end), log=is_loss if self.log is None else self.log, smoothing=2)

    def scores_against(self, key: str, selected: Trial | None, width: int, *, log: bool) -> Chart:
        """A dot for each trial. It is faint for one that has not finished."""
        trials = [trial for trial in self.sweep.trials if key in trial.values]
        places, labels, x_range = _x_axis(self._axes[key], [trial.values[key] for trial in trials])
        roles, dots = self._roles(selected), dict[str, list[tuple[float, float]]]()
        for trial in trials:
            if trial.score is not None:
                role = roles.get(trial.number, "curve0" if trial.state == "finished" else "abandoned")
                dots.setdefault(role, []).append((places[trial.values[key]], trial.score))
        marks = {"abandoned": "·", "curve0": "•", SELECTED: "○", BEST: "★"}  # a later one hides an earlier
        curves = [
            Curve(buckets_of(*np.array(dots[role]).T), role, kind="dots", mark=mark)
            for role, mark in marks.items()
            if role in dots
        ]
        title = min(
            f"{key}: score", f"{key.rpartition('.')[2]}: score", key=lambda one: len(one) > width - 10
        )
        return Chart(title, curves, x_range, log=log, empty="no scores yet", x_labels=labels)

    def _roles(self, selected: Trial | None) -> dict[int, str]:
        return {trial.number: role for trial, role in ((selected, SELECTED), (self.best, BEST)) if trial}


def _x_axis(axis: Axis, values: list[str]) -> tuple[dict[str, float], list[Tick], tuple[float, float]]:
    """Each value's place, the labels, and the range. Choices stand evenly apart, and numbers in order."""
    if axis.range is not None:
        scale = math.log10 if axis.log else float
        low, high = map(scale, axis.range)
        labels = [
            (at, rate(float(f"{10**at if axis.log else at:.2g}"))) for at in (low, (low + high) / 2, high)
        ]
        return {value: scale(float(value)) for value in values}, labels, (low, high)
    choices = list(dict.fromkeys([*axis.choices, *values]))
    with contextlib.suppress(ValueError):
        choices = sorted(choices, key=float)
    places = {value: float(at) for at, value in enumerate(choices)}
    # The frame under a chart has one cell for each character.
    labels = [
        (at, cropped(Span(one).text, 9).encode("ascii", "replace").decode()) for one, at in places.items()
    ]
    return places, labels, (-0.5, len(choices) - 0.5)
