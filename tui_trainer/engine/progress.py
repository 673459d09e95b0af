"""Where a run stands."""

import time
from typing import Any

from tui_trainer.engine.evaluation.totals import Totals


class Progress:
    def __init__(self) -> None:
        self.step = 0  # completed, as `epoch` is
        self.epoch = 0
        self.epoch_steps = 0  # of the epoch under way
        self.epoch_batches = 0
        self.totals = Totals()  # of the epoch under way
        self.row: dict[str, float] = {}  # what else its row of the epoch table will hold
        self.late_metrics: list[str] = []  # added to the config after the epoch under way began
        self.surplus_steps = 0  # what the epochs before a change of `drop_last` took beyond their length now
        self.evaluated_at: int | None = None  # the step of the last scheduled evaluation
        # What the last step still calls for, in this order. A run can be saved and left in between.
        self.owed: list[str] = []
        self.seconds = 0.0
        self._clocked = time.perf_counter()

    @property
    def current_epoch(self) -> int:
        """The epoch that the last step belongs to."""
        return self.epoch + (self.epoch_steps > 0)

    def clock(self) -> float:
        now = time.perf_counter()
        self.seconds += now - self._clocked
        self._clocked = now
        return self.seconds

    def restart_clock(self) -> None:
        """The time since the last reading was no training."""
        self._clocked = time.perf_counter()

    def close_epoch(self) -> None:
        self.epoch += 1
        self.epoch_steps = self.epoch_batches = 0
        self.totals, self.row, self.late_metrics = Totals(), {}, []

    def state_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return own | {"totals": self.totals.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Progress()) | state, totals=Totals())  # older checkpoints lack some
        self.totals.load_state_dict(state["totals"])
        self.restart_clock()
