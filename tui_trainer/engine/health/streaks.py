"""Streaks of skipped steps, and spikes in the loss."""

from typing import Any

_SETTLING_STEPS = 5
_MEMORY = 0.95
_LONGEST_SPIKE = 100  # steps; after that the high loss is the new level
# Near zero a loss varies tenfold from batch to batch, so the level is at least this share of the first.
_FLOOR = 0.05


class Health:
    def __init__(self) -> None:
        self.in_a_row = 0
        self.explained = False  # whether this streak has had its diagnosis
        self.spike_steps = 0
        self.level = 0.0  # a moving mean of the loss, without the spikes
        self.first_loss = 0.0
        self.seen = 0

    @property
    def calm(self) -> bool:
        return not self.in_a_row and not self.spike_steps

    def begins_spike(self, loss: float, factor: float | None) -> bool:
        """Takes in one finite loss."""
        if factor is not None and self.seen >= _SETTLING_STEPS:
            # A run that is blowing up still has some lower losses, and those must not pass for its recovery.
            limit = factor**0.5 if self.spike_steps else factor
            margin = (limit - 1) * max(abs(self.level), _FLOOR * abs(self.first_loss))
            if margin and loss - self.level > margin:
                self.spike_steps += 1
                if self.spike_steps <= _LONGEST_SPIKE:
                    return self.spike_steps == 1
                self.level = loss
        if not self.seen:
            self.first_loss = loss
        self.seen += 1
        self.spike_steps = 0
        self.level += (loss - self.level) * max(1 - _MEMORY, 1 / self.seen)
        return False

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
