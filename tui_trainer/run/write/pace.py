"""How fast a run goes, and when it will end."""

from collections import deque
from typing import NamedTuple

from tui_trainer.run.events import Scalars

_SPEED_SECONDS = 10.0
_OUTLOOK_SECONDS = 1800.0  # long enough to take in evaluations and saves


class _Point(NamedTuple):
    seconds: float
    steps: int
    samples: int


class Pace:
    """Measured on the run's own clock, which stands still during a pause."""

    def __init__(self) -> None:
        self._recent: deque[_Point] = deque()
        self._long: deque[_Point] = deque()

    def add(self, block: Scalars) -> None:
        samples = self._recent[-1].samples + block.samples if self._recent else 0
        point = _Point(block.ended, block.step, samples)
        for points, span in ((self._recent, _SPEED_SECONDS), (self._long, _OUTLOOK_SECONDS)):
            points.append(point)
            while len(points) > 2 and point.seconds - points[1].seconds >= span:
                points.popleft()

    def speed(self) -> tuple[float | None, float | None]:
        """Steps and samples a second."""
        gone = _between_ends(self._recent)
        return (None, None) if gone is None else (gone.steps / gone.seconds, gone.samples / gone.seconds)

    def seconds_left(self, total_steps: int | None) -> float | None:
        gone = _between_ends(self._long)
        if gone is None or gone.steps <= 0 or total_steps is None:
            return None
        return max(0, total_steps - self._long[-1].steps) * gone.seconds / gone.steps


def _between_ends(points: deque[_Point]) -> _Point | None:
    if len(points) < 2 or points[-1].seconds <= points[0].seconds:
        return None
    first, last = points[0], points[-1]
    return _Point(last.seconds - first.seconds, last.steps - first.steps, last.samples - first.samples)
