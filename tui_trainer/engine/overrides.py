"""All that was changed by hand or by a rollback. Neither a resume nor a rewind undoes it."""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tui_trainer.config import Config, diff
from tui_trainer.config.changes import with_settings
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.optim.rate import NO_RATE
from tui_trainer.engine.plan import Planner
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.task import Task
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Steered


@dataclass(eq=False)
class Overrides:
    env: Environment
    launch_config: Config
    task: Task
    learner: Learner
    callbacks: Mapping[str, Any]
    planner: Planner
    epochs: Epochs
    progress: Progress

    def __post_init__(self) -> None:
        self._rate = self.learner.rate
        self.rollbacks = 0
        self.rolled_back_to: int | None = None
        self.rolled_back_from: int | None = None
        self._apply({})

    def _apply(self, values: dict[str, Any]) -> None:
        config = with_settings(self.launch_config, values)
        self.learner.configure(config, self.planner.length(config.settings))
        self.env.inbox.quit_after(config.settings.quit_after_minutes)
        self.task.set_loss_weights(config.settings.loss)
        self._values, self.config, self.settings = values, config, config.settings

    def reapply(self) -> None:
        """After a checkpoint was loaded, which brought the values of its own time."""
        self._apply(self._values)

    def change(self, values: Mapping[str, Any]) -> None:
        """Raises `Refusal`, and then nothing has changed."""
        self._refuse_unfit(values)
        rate, loss, old_values, old_config = self._rate, self.task.loss, self._values, self.config
        was, in_scheduler = rate.configured, rate.in_scheduler
        weights = (
            copy.deepcopy(loss.state_dict())
            if hasattr(loss, "set_weight") and hasattr(loss, "state_dict")
            else None
        )
        try:
            self._apply(old_values | dict(values))
            rate.follow_change(old_config.flat, self.config.flat, was)
            if not 0 <= (rate.at(self.progress.step + 1) or 0) < math.inf:
                raise Refusal("that would take the rate out of the range of numbers")
        except (Refusal, ValueError, TypeError, ArithmeticError) as error:
            if weights is not None:
                loss.load_state_dict(weights)
            self._apply(old_values)
            rate.in_scheduler = in_scheduler
            raise Refusal(str(error)) from None
        if "nan.detect_anomaly" in values:
            torch.set_anomaly_enabled(self.settings.nan.detect_anomaly)

    def _refuse_unfit(self, values: Mapping[str, Any]) -> None:
        sections, awaited = {key.partition(".")[0] for key in values}, values.get("stop.wait_for")
        if "optimizer.lr" in values and not self._rate.exists:
            raise Refusal(NO_RATE)
        if "optimizer.weight_decay" in values and "weight_decay" not in self.learner.optimizer.defaults:
            raise Refusal("this optimizer has no weight decay")
        if "loss" in sections and not hasattr(self.task.loss, "set_weight"):
            raise Refusal(
                "only a WeightedLoss, or a loss with set_weight(name, value), can change its weights"
            )
        if awaited is not None and not hasattr(self.callbacks.get(awaited), "done"):
            raise Refusal(f"there is no callback {awaited} with a `done` attribute")
        if "scheduler" in sections and self.settings.scheduler is None:
            raise Refusal("this run has no scheduler")

    def note_rollback(self, step: int) -> None:
        """From the present step to this one."""
        self.rollbacks += 1
        self.rolled_back_to, self.rolled_back_from = step, self.progress.step
        self._rate.scale(self.settings.nan.rollback_lr_factor)

    def as_event(self) -> Steered:
        return Steered(
            factors=list(self._rate.manual_factors),
            settings=dict(self._values),
            rollbacks=self.rollbacks,
            rolled_back_to=self.rolled_back_to,
            rolled_back_from=self.rolled_back_from,
            in_scheduler=self._rate.in_scheduler,
            configured_lr=self._rate.configured,
            epoch=self.progress.epoch,
            settled=self.epochs.settled,
        )

    def publish(self) -> None:
        self.env.reporter.next_lr = self._rate.at(self.progress.step + 1)
        self.env.reporter.emit(self.as_event())
        self.env.reporter.emit(self.planner.plan(self.settings))

    def take_over(self, steered: Steered, config_then: Mapping[str, Any] | None = None) -> None:
        """The inverse of `as_event`. A key that the config has changed since then follows the config."""
        flat = self.launch_config.flat
        changes = [] if config_then is None else diff(config_then, flat)
        changed = {change.key for change in changes}
        values = {key: value for key, value in steered.settings.items() if key not in changed}
        if flat.get("loss._target_") == "WeightedLoss":  # its checkpoints would bring a dropped weight back
            dropped = (change.key for change in changes if change.new is None)
            values |= {key: 1.0 for key in dropped if re.fullmatch(r"loss\.weights\.[^.]+", key)}
        self._apply(values)
        self._rate.manual_factors, self._rate.in_scheduler = list(steered.factors), steered.in_scheduler
        if config_then is not None:
            before = {**config_then, **steered.settings}
            self._rate.follow_change(before, self.config.flat, steered.configured_lr)
        self.rollbacks = steered.rollbacks
        self.rolled_back_to, self.rolled_back_from = steered.rolled_back_to, steered.rolled_back_from
