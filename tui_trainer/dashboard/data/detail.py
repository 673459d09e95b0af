"""Exact values, read again from the journal where a history's buckets are too coarse."""

import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from tui_trainer.dashboard.data.blocks import Numbers, Points, columns_of
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import COUNT, FIRST, LAST, Series


class Detail:
    """One name between two steps, read from the journal a slice of time at once."""

    def __init__(self, history: History, name: str, first: int, last: int) -> None:
        self.stretch = (name, first, last, history.line)
        self.series = Series()
        self.complete = False
        self._history = history
        self._seq = -1
        self._events: Iterator[Numbers] | None = None

    def read(self, deadline: float) -> bool:
        """True when it has just become complete. Further calls add what the run has logged since."""
        name, first, last, _ = self.stretch
        self._events = self._events or self._history.reread(first, last, self._seq)
        for event in self._events:
            self._seq = event.seq
            self.series.extend(*_between(event, name, first, last))
            if time.monotonic() > deadline:
                self.series.fold()
                return False
        was_complete, self.complete, self._events = self.complete, True, None
        return not was_complete


def nearest_value(history: History, name: str, step: int) -> tuple[int, float] | None:
    """The logged step closest to `step`, and its value exactly as the journal has it."""
    buckets = history.buckets(name)
    if not buckets.size:
        return None
    bucket = buckets[:, np.argmin(np.maximum(buckets[FIRST] - step, step - buckets[LAST]))]
    target = min(max(step, bucket[FIRST]), bucket[LAST])
    every_step = bucket[COUNT:].sum() > bucket[LAST] - bucket[FIRST]  # finite or not
    first, last = (target, target) if every_step else (bucket[FIRST], bucket[LAST])
    found: dict[float, float] = {}
    for event in history.reread(first, last):
        found.update(zip(*_between(event, name, first, last), strict=True))
    nearest = min(found, key=lambda logged: abs(logged - step), default=None)
    return None if nearest is None else (int(nearest), found[nearest])


def _between(event: Numbers, name: str, first: float, last: float) -> Points:
    steps, values = columns_of(event).get(name, (array("d"), array("d")))
    inside = slice(bisect_left(steps, first), bisect_right(steps, last))
    return steps[inside], values[inside]
