"""Where a run's time goes. The engine is in one phase at any moment, so the phases add up to the whole."""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

from tui_trainer.run.events import Timing

CALLBACK, RESTART = "callbacks.", "restarts."  # a callback's name follows

_SECONDS_BETWEEN_REPORTS = 2.0
_SECONDS_BETWEEN_SAMPLES = 0.05
_MOST_MARKS = 1 << 14  # a long evaluation between two steps could make any number

Seconds = Mapping[str, float]  # by phase


class Timer:
    """Besides callbacks, the phases are those of `Timing`, `other`, and `ahead` for the next step's data."""

    def __init__(self, make_event: Callable[[], Any] | None = None) -> None:
        """`make_event` is for a device that works behind the host's back."""
        self._device = None if make_event is None else _DeviceClock(make_event)
        self._mark: Callable[[str, float], None] | None = None  # during a step that is sampled
        self._phase, self._entered = "other", perf_counter()
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._compared: Seconds = {}  # what had been spent when the ranks last met
        self._lateness: defaultdict[tuple[int, str], float] = defaultdict(float)  # by rank and phase
        self._steps, self._due = 0, -math.inf

    def enter(self, phase: str) -> str:
        """Returns the phase that ends."""
        now, before = perf_counter(), self._phase
        self._spent[before] += now - self._entered
        self._phase, self._entered = phase, now
        if self._mark is not None:
            self._mark(phase, now)
        return before

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        before = self.enter(phase)
        try:
            yield
        finally:
            self.enter(before)

    def restart(self) -> None:
        """Nothing counts until the next step has ended. It may compile, or start workers."""
        self._due, self._mark = -math.inf, None
        if self._device is not None:
            self._device.forget()

    def end_step(self) -> bool:
        """True when it is time to `take` a report."""
        self._steps += 1
        if self._device is not None:
            self._mark = self._device.end_step(self._phase, self._entered)
        if self._entered < self._due:
            return False
        if self._due == -math.inf:
            self.take()
            return False
        return True

    def take(self) -> Timing:
        """Of the time since the last one."""
        spent: Seconds = self._spent
        if self._device is not None:
            spent = self._device.correct(spent, self._steps)
        timing = _report(spent, self._steps)
        if self._lateness:
            (rank, phase), seconds = max(self._lateness.items(), key=lambda item: item[1])
            if seconds > timing.ranks / 2:
                timing.late_rank, timing.late_in = rank, "data" if phase == "ahead" else phase
        self._compared = {phase: -seconds for phase, seconds in self.since_ranks_met().items()}
        self._spent, self._lateness = defaultdict(float), defaultdict(float)
        self._steps, self._due = 0, self._entered + _SECONDS_BETWEEN_REPORTS
        return timing

    def since_ranks_met(self) -> Seconds:
        phases = (self._spent.keys() | self._compared.keys()) - {"ranks"}
        return {phase: self._spent.get(phase, 0.0) - self._compared.get(phase, 0.0) for phase in phases}

    def compare(self, by_rank: Sequence[Seconds], rank: int) -> None:
        """Takes each rank's `since_ranks_met`, and finds the waits that torch hides inside the two passes.

        A pass has waited if it took longer than on another rank, but only as long as some rank came later.
        """
        own = dict(by_rank[rank])
        passes = [
            [one.get("forward", 0.0), one.get("backward", 0.0) + one.get("ahead", 0.0)] for one in by_rank
        ]
        for index, phase in enumerate(("forward", "backward")):
            arrivals = [
                sum(one.values()) - sum(its[index:]) for one, its in zip(by_rank, passes, strict=True)
            ]
            longer = passes[rank][index] - min(its[index] for its in passes)
            waited = min(longer, max(arrivals) - arrivals[rank])
            own[phase] = own.get(phase, 0.0) - waited
            self._spent[phase] -= waited
            self._spent["ranks"] += waited
        for other, theirs in enumerate(by_rank):
            for phase, seconds in theirs.items() if other != rank else ():
                self._lateness[other, phase] += seconds - own.get(phase, 0.0)
        self._compared = dict(self._spent)


class _Mark(NamedTuple):
    phase: str  # that begins here
    seconds: float  # by the host's clock
    event: Any


class _DeviceClock:
    """The host's clock charges a device's work to whoever happens to wait for it.

    So now and then a step puts an event into the device's queue at each change of phase. By those, a phase
    has the work that it queued and the time that it left the device idle, but no wait that the device was
    busy through. They are read once the device has passed them, so nothing waits.
    """

    def __init__(self, make_event: Callable[[], Any]) -> None:
        self._make_event, self._due = make_event, 0.0
        self._marks: list[_Mark] = []
        self._queued: deque[list[_Mark]] = deque()
        self._errors: defaultdict[str, float] = defaultdict(float)  # of the host's clock, in the samples
        self._samples = 0
        self._mean_errors: Seconds = {}

    def forget(self) -> None:
        self._marks = []

    def end_step(self, phase: str, now: float) -> Callable[[str, float], None] | None:
        """Returns what to call at each change of phase, if the next step is a sample."""
        while self._queued and self._queued[0][-1].event.query():
            self._samples += 1
            for start, end in pairwise(self._queued.popleft()):
                on_device = start.event.elapsed_time(end.event) / 1000
                self._errors[start.phase] += on_device - (end.seconds - start.seconds)
        if 0 < len(self._marks) < _MOST_MARKS:
            self._queued.append(self._marks)
        self._marks = []
        if now < self._due:
            return None
        self._due = now + _SECONDS_BETWEEN_SAMPLES
        self._mark(phase, perf_counter())
        return self._mark

    def correct(self, spent: Seconds, steps: int) -> Seconds:
        if self._samples:
            self._mean_errors = {phase: error / self._samples for phase, error in self._errors.items()}
            self._errors, self._samples = defaultdict(float), 0
        true = {
            phase: max(0.0, own + steps * self._mean_errors.get(phase, 0.0)) for phase, own in spent.items()
        }
        scale = sum(spent.values()) / (sum(true.values()) or 1.0)
        return {phase: seconds * scale for phase, seconds in true.items()}

    def _mark(self, phase: str, now: float) -> None:
        if len(self._marks) < _MOST_MARKS:
            event = self._make_event()
            event.record()
            self._marks.append(_Mark(phase, now, event))


def _report(spent: Seconds, steps: int) -> Timing:
    def of(*phases: str) -> float:
        return max(0.0, sum(spent.get(phase, 0.0) for phase in phases))

    def named(kind: str) -> dict[str, float]:
        return {phase.removeprefix(kind): of(phase) for phase in spent if phase.startswith(kind)}

    return Timing(
        data=of("data", "ahead"),
        compute=of(*spent.keys() - {"data", "ahead", "evaluation", "saving"}),
        evaluation=of("evaluation"),
        saving=of("saving"),
        steps=steps,
        forward=of("forward"),
        backward=of("backward"),
        update=of("update"),
        ranks=of("ranks"),
        callbacks=named(CALLBACK),
        restarts=named(RESTART),
    )
