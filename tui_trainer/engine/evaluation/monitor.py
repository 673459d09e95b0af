"""The one figure that picks the best weights and drives early stopping."""

import math
from typing import Any

from tui_trainer.run.events import Mode

_SAVED = ("best", "best_step", "latest", "latest_step", "waited", "target_counts")


class Monitor:
    def __init__(self, name: str, mode: Mode) -> None:
        self.name = name
        self.mode = mode
        self.best: float | None = None
        self.best_step: int | None = None
        self.latest: float | None = None
        self.latest_step: int | None = None
        self.waited = 0  # scheduled evaluations since the best one
        self.target_counts = False  # whether `stop.wait_for` was done when `latest` was measured

    def is_better(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        return self.best is None or (value < self.best if self.mode == "min" else value > self.best)

    def record(self, value: float, step: int, *, target_counts: bool) -> bool:
        """True for a new best."""
        self.latest, self.latest_step, self.target_counts = value, step, target_counts
        if not self.is_better(value):
            self.waited += 1
            return False
        self.best, self.best_step, self.waited = value, step, 0
        return True

    def has_reached(self, target: float) -> bool:
        if self.latest is None or not self.target_counts or not math.isfinite(self.latest):
            return False
        return self.latest <= target if self.mode == "min" else self.latest >= target

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
