"""Where a run stands."""

import time
from typing import Any

_SAVED = ("step", "epoch", "epoch_steps", "epoch_batches", "seconds")


class Progress:
    def __init__(self) -> None:
        self.step = 0  # completed, as `epoch` is
        self.epoch = 0
        self.epoch_steps = 0  # of the epoch under way
        self.epoch_batches = 0
        self.seconds = 0.0
        self.turn: str | None = None  # the one under way
        self._in_step = False
        self._clocked = time.perf_counter()

    @property
    def current_step(self) -> int:
        """The step under way, or else the last one."""
        return self.step + self._in_step

    @property
    def current_epoch(self) -> int:
        """The epoch that `current_step` belongs to."""
        return self.epoch + (self._in_step or self.epoch_steps > 0)

    def begin_step(self) -> None:
        self._in_step = True

    def end_step(self, batches: int) -> None:
        """Without batches there was no step: a stream had run out."""
        self._in_step = False
        if batches:
            self.step += 1
            self.epoch_steps += 1
            self.epoch_batches += batches

    def end_epoch(self) -> None:
        self.epoch += 1
        self.epoch_steps = self.epoch_batches = 0

    def clock(self) -> float:
        now = time.perf_counter()
        self.seconds += now - self._clocked
        self._clocked = now
        return self.seconds

    def restart_clock(self) -> None:
        """The time since the last reading was no training."""
        self._clocked = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _SAVED if name in state})
        self.restart_clock()
