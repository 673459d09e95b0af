"""The learning rate, whole. Each group's rate for a step is the product of

    the scheduler's rate        `Schedule.rates`, from those that the optimizer was built with
    the group's `lr_scale`
    the warm-up                 step / `train.warmup_steps`, up to 1
    the change of the config    `optimizer.lr` now / at the run's start
    the manual factor           from the keys, `ctl lr` and rollbacks
    the callbacks' factor       from `run.send("lr ...")`

A rewind takes the scheduler and the callbacks' factor back. The config and the manual factor stay.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from tui_trainer.config import Config
from tui_trainer.engine.optim.schedule import Length, Schedule
from tui_trainer.errors import Refusal

_REPLACING = ("max_lr", "base_lr")  # a scheduler that has these takes no notice of the optimizer's rate
_UNDO_DEPTH = 50
_ROUNDING = 1 + 1e-9  # 0.1 x 0.1 x 0.1 is a little more than 0.001
NO_RATE = "this optimizer has no learning rate"


class LearningRate:
    """Only this writes a rate into the optimizer. One that the user's code writes there is taken over."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule, lr_scales: Sequence[float | None]) -> None:
        self._optimizer, self._schedule = optimizer, schedule
        self.exists = bool(schedule.rates)  # some optimizers find their own step size
        # These two outlive a rewind, so the journal keeps them and not the checkpoint.
        self.manual_factors = [1.0]  # the last holds, and `undo` goes back to the others
        self.in_scheduler = 1.0  # how much of the config's change the scheduler's own arguments have made
        self.fixed: float | None = None  # for the range test: `optimizer.lr`, without a schedule
        self._by_callbacks = 1.0
        self._aim: float | None = None  # a callback's rate for the next step, without the manual factor
        self._lr_scales = {index: scale for index, scale in enumerate(lr_scales) if scale is not None}
        self._first_as_built = next(filter(None, schedule.rates), 1.0)
        self._uses_default = bool(lr_scales) or optimizer.defaults.get("lr") in schedule.rates
        self.configured = self._unstated_rate()  # `optimizer.lr`
        self._configured_at_start: float | None = None
        self._warmup_steps = 0
        self.optimizer_key, self.scheduler_key = "optimizer", "scheduler"  # a turn may have its own
        self._written = self._in_optimizer()

    def at(self, step: int) -> float | None:
        """The first group's rate for a step, counted from 1."""
        if self._aim is not None:
            return self._aim * self.manual_factors[-1]
        return (
            self._schedule.rates[0] * self._lr_scales.get(0, 1.0) * self._factor(step)
            if self.exists
            else None
        )

    @property
    def in_use(self) -> float | None:
        """The first group's, as the optimizer has it now."""
        return float(self._optimizer.param_groups[0]["lr"]) if self.exists else None

    def apply(self, step: int) -> None:
        """Writes the step's rates into the optimizer."""
        if not self.exists:
            return
        self._schedule.warn_if_past_end()
        if self._aim is not None:
            wanted, self._aim = self._aim * self.manual_factors[-1], None
            self._by_callbacks *= wanted / (self.at(step) or wanted)
        factor, scales = self._factor(step), self._lr_scales
        rates = [rate * scales.get(index, 1.0) * factor for index, rate in enumerate(self._schedule.rates)]
        if self.fixed is not None:
            whole = self._schedule.made_of(self.configured)  # under layer decay, not the first group's
            rates = [self.fixed * (rate / whole if whole else 1.0) for rate in rates]
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._written = rates

    def _factor(self, step: int) -> float:
        if self.fixed is not None:
            return 1.0
        factor = self.manual_factors[-1] * self._by_callbacks
        if self._configured_at_start:
            factor *= self.configured / self._configured_at_start / self.in_scheduler
        return factor * (step / self._warmup_steps) if step < self._warmup_steps else factor

    # What moves the scheduler on

    def after_step(self, step: int) -> None:
        if self._schedule.scheduler is not None:
            self.notice()
            self._schedule.after_step(step)
            self._written = self._in_optimizer()

    def after_epoch(self) -> None:
        self.notice()
        self._schedule.after_epoch()
        self._written = self._in_optimizer()

    def after_evaluation(self, monitored: float, *, afresh: bool = False) -> None:
        """`afresh` is for the first score of a new monitor."""
        self.notice()
        self._schedule.after_evaluation(monitored, afresh)
        self._written = self._in_optimizer()

    def fallen_to(self, floor: float) -> float | None:
        """The scheduler's rate, if it has come down to the floor or below."""
        rate = self._schedule.rates[0]
        return rate if rate <= floor * _ROUNDING and rate < self._schedule.peak else None

    # Steering

    def configure(self, config: Config, length: Length) -> None:
        settings, turn = config.settings, self._schedule.turn
        self.optimizer_key, optimizer = settings.for_turn(turn, "optimizer")
        self.scheduler_key, _ = settings.for_turn(turn, "scheduler")
        if not self.exists:
            _refuse_rate_settings(config, turn)
            return
        self.notice()
        self._schedule.configure(config, length)
        self._written = self._in_optimizer()
        stated = optimizer.get("lr") if isinstance(optimizer, Mapping) else None
        self.configured = float(stated) if isinstance(stated, int | float) else self._unstated_rate()
        if self._configured_at_start is None:
            self._configured_at_start = self.configured
        self._warmup_steps = settings.train.warmup_steps

    def _unstated_rate(self) -> float:
        """What an omitted `optimizer.lr` stands for. A factory may not use the optimizer's default."""
        default = self._optimizer.defaults.get("lr") if self._uses_default else self._first_as_built
        return 1.0 if default is None else float(default)

    def follow_change(self, before: Mapping[str, Any], after: Mapping[str, Any], was: float | None) -> None:
        """After `configure`. With `max_lr: ${optimizer.lr}` a new rate must not count twice.

        `was` is `configured` from before, as the flat configs have only a digest of an `${env:...}`.
        """
        old, new = (flat.get(f"{self.optimizer_key}.lr") for flat in (before, after))
        was = old if isinstance(old, int | float) else was
        if not (old and new and was and self.configured):
            return
        prefix = f"{self.scheduler_key}."
        changed = (key for key in after if key.startswith(prefix) and before.get(key) != after[key])
        if any(key.endswith(_REPLACING) or (before.get(key), after[key]) == (old, new) for key in changed):
            self.in_scheduler *= self.configured / was

    def script(self, number: float, is_factor: bool) -> None:
        """A callback's rate becomes a factor only at the next step, as the schedule may move on before it."""
        if not self.exists:
            raise Refusal(f"a callback sent a rate, but {NO_RATE}")
        if not is_factor:
            self._aim = number / self.manual_factors[-1]
        elif self._aim is not None:
            self._aim *= number
        else:
            self._by_callbacks *= number

    def join(self, groups: Sequence[dict[str, Any]]) -> None:
        """New groups, with the rates that they would have started the run with."""
        if self.exists:
            self._schedule.insert_groups([float(group["lr"]) for group in groups])
            self._written = self._in_optimizer()

    def notice(self) -> None:
        """Takes over rates that a callback or the optimizer has written, and groups that were added."""
        if (found := self._in_optimizer()) == self._written:
            return
        pairs = zip(self._schedule.rates, self._written, found, strict=False)
        rates = [own if new == old else new / (old / own if old and own else 1) for own, old, new in pairs]
        self._schedule.take_over(rates + found[len(rates) :])
        self._written = found

    def _in_optimizer(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups] if self.exists else []

    def state_dict(self) -> dict[str, Any]:
        self.notice()
        own = {
            "configured_at_start": self._configured_at_start,
            "uses_default": self._uses_default,
            "scripted": self._by_callbacks,
            "aim": self._aim,
        }
        return {"rate": own, "schedule": self._schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After the optimizer's."""
        own = state["rate"]
        self._configured_at_start, self._by_callbacks = own["configured_at_start"], own["scripted"]
        self._aim, self._uses_default = own["aim"], own.get("uses_default", True)
        self._schedule.load_state_dict(state["schedule"])
        self._written = self._in_optimizer()


def scale(rates: Sequence[LearningRate], chosen: Sequence[LearningRate], factor: float) -> None:
    """By hand. All the rates note it, so that `undo` knows which changes were made together."""
    scaled = [rate.manual_factors[-1] * (factor if rate in chosen else 1) for rate in rates]
    if not all(0 < one < math.inf for one in scaled):
        raise Refusal("that would take the rate out of the range of numbers")
    for rate, one in zip(rates, scaled, strict=True):
        rate.manual_factors = [*rate.manual_factors[-_UNDO_DEPTH:], one]


def undo(rates: Sequence[LearningRate], chosen: Sequence[LearningRate]) -> None:
    """The last change, or the last one that reached the chosen rate."""
    count = len(rates[0].manual_factors)
    own = chosen[0].manual_factors
    changes = [at for at in range(1, count) if len(chosen) == len(rates) or own[at] != own[at - 1]]
    if not changes:
        raise Refusal("there is no change of the rate to undo")
    last = changes[-1]
    for rate in chosen:
        rate.manual_factors[last:] = [rate.manual_factors[last - 1]] * (count - last)
    if all(rate.manual_factors[last] == rate.manual_factors[last - 1] for rate in rates):
        for rate in rates:
            del rate.manual_factors[last]


def _refuse_rate_settings(config: Config, turn: str | None) -> None:
    settings = config.settings
    scheduler_key, scheduler = settings.for_turn(turn, "scheduler")
    in_use = {
        scheduler_key: scheduler is not None,
        "train.warmup_steps": settings.train.warmup_steps,
        "nan.rollbacks": settings.nan.rollbacks,
        **{f"groups.{name}.lr_scale": group.lr_scale is not None for name, group in settings.groups.items()},
    }
    for key, is_used in in_use.items():
        if is_used:
            raise config.error(key, f"works on the rate, and {NO_RATE}")
