"""A learning rate range test: trains at a rate that rises step by step, until the loss blows up."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tui_trainer.engine.build import Job
from tui_trainer.engine.optim.rate import NO_RATE
from tui_trainer.errors import Refusal

_FIRST_STEPS = 5  # their mean is the loss before any learning
_BLOWN_UP = 3.0  # times that loss
_WINDOW_SHARE = 0.04  # of the points, to either side, that a smoothed one is the mean of
_STANDARD_ERRORS = 4.0  # by which the loss must have fallen
_SAFETY = 10.0  # the lowest loss comes when the rate is already too high to keep up


class Point(NamedTuple):
    rate: float
    loss: float


class Suggestion(NamedTuple):
    rate: float
    lowest: Point  # of the smoothed curve
    at_end: bool  # the loss was still falling


def sweep(job: Job, low: float, high: float, steps: int) -> Iterator[Point]:
    """The rate is `optimizer.lr`. Schedule and warm-up are left out, and so are skipped steps."""
    if job.settings.turns:
        raise job.overrides.config.error("turns", "find-lr needs one loss that falls, and turns have several")
    if not job.learner.rate.exists:
        raise Refusal(f"{NO_RATE} to find")
    settings = job.settings
    losses: list[float] = []
    skipped = 0
    for rate in np.geomspace(low, high, steps).tolist():
        job.learner.rate.fixed = rate
        outcome = job.step(lambda: job.data.window(settings.train.accumulate, cycle=True))
        assert outcome is not None  # a window that cycles is never empty
        if not outcome.applied:
            skipped += outcome.skipped not in (None, "overflow")
            if skipped >= settings.nan.max_in_a_row:
                return
            continue
        skipped = 0
        losses.append(outcome.totals.loss)
        yield Point(rate, outcome.totals.loss)
        if _has_blown_up(losses):
            return


def _has_blown_up(losses: list[float]) -> bool:
    """Two steps in a row, as one may be a hard batch. A loss may be negative."""
    if len(losses) < _FIRST_STEPS + 2:
        return False
    first = math.fsum(losses[:_FIRST_STEPS]) / _FIRST_STEPS
    return min(losses[-2:]) - first > (_BLOWN_UP - 1) * max(abs(first), first - min(losses))


def smoothed(points: Sequence[Point]) -> list[Point]:
    """A centred mean: a moving one lags, and would make too high a rate look good."""
    reach, losses = _reach(points), [point.loss for point in points]
    return [
        Point(point.rate, float(np.mean(losses[max(0, index - reach) : index + reach + 1])))
        for index, point in enumerate(points)
    ]


def suggest(points: Sequence[Point]) -> Suggestion | None:
    """None if the loss did not fall by more than its noise."""
    if len(points) <= _FIRST_STEPS:
        return None
    curve, reach = smoothed(points), _reach(points)
    index = min(range(len(curve)), key=lambda index: curve[index].loss)
    before = [point.loss for point in points[: max(index, _FIRST_STEPS)]]
    noise = float(np.median(np.abs(np.diff(before))))  # about one batch's standard deviation
    start = float(np.mean(before[: max(_FIRST_STEPS, len(before) // 4)]))
    if start - curve[index].loss <= _STANDARD_ERRORS * noise / math.sqrt(reach + 1):
        return None
    rate = float(f"{curve[index].rate / _SAFETY:.1e}")
    return Suggestion(rate, curve[index], at_end=index == len(curve) - 1)


def _reach(points: Sequence[Point]) -> int:
    return max(1, round(_WINDOW_SHARE * len(points)))
