"""The learning rate: the scheduler's own, times the warm-up, times all that has been steered."""

from collections.abc import Mapping
from typing import Any

from tui_trainer.config.schema import Settings
from tui_trainer.engine.optim.optimizers import Optimization
from tui_trainer.engine.optim.schedule import Schedule

_REPLACING = ("max_lr", "base_lr")  # a scheduler that has these takes no notice of the optimizer's rate


def taken_up_by_scheduler(
    before: Mapping[str, Any], after: Mapping[str, Any], old_rate: float | None, new_rate: float
) -> float:
    """New / old of `optimizer.lr` between two flat configs if the scheduler's rates changed with it, else 1.

    With `max_lr: ${optimizer.lr}` the two are one change, which must not scale the rate twice.
    The rates come apart, as a flat config has only a digest of one that came from the environment.
    """
    old, new = before.get("optimizer.lr"), after.get("optimizer.lr")
    old_rate = old if isinstance(old, int | float) else old_rate
    if not (old and new and old_rate and new_rate):
        return 1.0
    changed = (key for key in after if key.startswith("scheduler.") and before.get(key) != after[key])
    follows = any(key.endswith(_REPLACING) or (before.get(key), after[key]) == (old, new) for key in changed)
    return new_rate / old_rate if follows else 1.0


class LearningRate:
    def __init__(self, optimization: Optimization, schedule: Schedule) -> None:
        self.manual = 1.0  # outlives rewinds, so it is saved with the steering
        self.in_scheduler = 1.0  # likewise; see `taken_up_by_scheduler`
        self._scripted = 1.0  # by callbacks, which do the same again after a rewind
        self._aim: float | None = None  # a callback's rate for the next step, without the manual factor
        self._optimizer = optimization.optimizer
        self._schedule = schedule
        scales = (group.settings.lr_scale for group in optimization.groups)
        self._scales = [1.0 if scale is None else scale for scale in scales]
        self.configured = self._configured_at_start = float(self._optimizer.defaults.get("lr", 1.0))
        self._warmup_steps = 0

    def configure(self, settings: Settings) -> None:
        stated = settings.optimizer.get("lr") if isinstance(settings.optimizer, Mapping) else None
        self.configured = float(
            stated if isinstance(stated, int | float) else self._optimizer.defaults.get("lr", 1.0)
        )
        self._warmup_steps = settings.train.warmup_steps

    def script(self, number: float, is_factor: bool) -> None:
        """A callback's rate becomes a factor only at the next step, as the schedule may move on before it."""
        if not is_factor:
            self._aim = number / self.manual
        elif self._aim is not None:
            self._aim *= number
        else:
            self._scripted *= number

    def at(self, step: int) -> float:
        """The first group's rate for a step, counted from 1."""
        if self._aim is not None:
            return self._aim * self.manual
        return self._schedule.rates[0] * self._scales[0] * self._factor(step)

    def apply(self, step: int) -> float:
        if self._aim is not None:
            wanted, self._aim = self.at(step), None
            self._scripted *= wanted / (self.at(step) or wanted)
        factor = self._factor(step)
        groups = self._optimizer.param_groups
        for group, rate, scale in zip(groups, self._schedule.rates, self._scales, strict=True):
            group["lr"] = rate * scale * factor
        return float(groups[0]["lr"])

    def _factor(self, step: int) -> float:
        factor = self.manual * self._scripted
        if self._configured_at_start:
            factor *= self.configured / self._configured_at_start / self.in_scheduler
        return factor * (step / self._warmup_steps) if step < self._warmup_steps else factor

    def state_dict(self) -> dict[str, Any]:
        return {
            "configured_at_start": self._configured_at_start,
            "scripted": self._scripted,
            "aim": self._aim,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._configured_at_start, self._scripted = state["configured_at_start"], state["scripted"]
        self._aim = state["aim"]
