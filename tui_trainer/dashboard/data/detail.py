"""What the summaries are too coarse for: a zoomed stretch of a curve, and the value at one step."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.index import Numbers, columns_of
from tui_trainer.dashboard.data.series import COUNT, FIRST, LAST, NON_FINITE, Series


class Detail:
    """One name between two steps, read from the journal a slice of time at once."""

    def __init__(self, history: History, name: str, first: int, last: int) -> None:
        self.stretch = (name, first, last, history.line)
        self.series = Series()
        self.complete = False
        self._history = history
        self._seq = -1
        self._events: Iterator[Numbers] | None = None

    def read(self, deadline: float) -> None:
        """Once complete, further calls add what the run has logged since."""
        name, first, last, _ = self.stretch
        self._events = self._events or self._history.reread(first, last, self._seq)
        for event in self._events:
            self._seq = event.seq
            for logged, steps, values in columns_of(event):
                if logged == name:
                    inside = slice(bisect_left(steps, first), bisect_right(steps, last))
                    self.series.extend(steps[inside], values[inside])
            if time.monotonic() > deadline:
                self.series.fold()
                return
        self._events, self.complete = None, True


def nearest_value(history: History, name: str, step: int) -> tuple[int, float] | None:
    """The logged step closest to `step`, and its value exactly as the journal has it."""
    buckets = history.buckets(name)
    if not buckets.size:
        return None
    bucket = buckets[:, np.argmin(np.maximum(buckets[FIRST] - step, step - buckets[LAST]))]
    target = min(max(step, bucket[FIRST]), bucket[LAST])
    every_step = bucket[COUNT] + bucket[NON_FINITE] > bucket[LAST] - bucket[FIRST]
    first, last = (target, target) if every_step else (bucket[FIRST], bucket[LAST])
    found = {
        int(logged_step): value
        for event in history.reread(first, last)
        for logged, steps, values in columns_of(event)
        if logged == name and steps and steps[0] <= last and steps[-1] >= first
        for logged_step, value in zip(steps, values, strict=True)
    }
    return min(found.items(), key=lambda point: abs(point[0] - step), default=None)
