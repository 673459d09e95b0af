"""Reports where the time goes."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

from tui_trainer.run.events import Timing

_SECONDS_BETWEEN = 2.0

Purpose = Literal["data", "evaluation", "saving"]


class Timer:
    """What goes to none of the purposes counts as computing."""

    def __init__(self, emit: Callable[[Timing], None]) -> None:
        self._emit = emit
        self._since: float | None = None
        self._spent: dict[Purpose, float] = {"data": 0.0, "evaluation": 0.0, "saving": 0.0}

    def add(self, purpose: Purpose, seconds: float) -> None:
        self._spent[purpose] += seconds

    @contextlib.contextmanager
    def timing(self, purpose: Purpose) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.add(purpose, time.perf_counter() - began)

    def report_if_due(self, now: float) -> None:
        """`now` is the run's seconds of training, which a rewind turns back."""
        if self._since is not None and 0 <= now - self._since < _SECONDS_BETWEEN:
            return
        spent = self._spent
        if self._since is not None and now > self._since:
            compute = max(0.0, now - self._since - sum(spent.values()))
            self._emit(
                Timing(
                    data=spent["data"],
                    compute=compute,
                    evaluation=spent["evaluation"],
                    saving=spent["saving"],
                )
            )
        self._since, self._spent = now, dict.fromkeys(spent, 0.0)
