"""All that was changed by hand, by a rollback or for want of memory. No resume or rewind undoes it."""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tui_trainer.config import Config, diff
from tui_trainer.config.changes import with_settings, without_turn
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.optim.learner import Learner, named
from tui_trainer.engine.optim.rate import NO_RATE, LearningRate, scale, undo
from tui_trainer.engine.plan import Planner
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.splitting import Splitter
from tui_trainer.engine.task import Task
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.commands import parse_rate
from tui_trainer.run.events import Steered, SteeredRate


@dataclass(eq=False)
class Overrides:
    env: Environment
    launch_config: Config
    task: Task
    learners: list[Learner]
    splitter: Splitter
    callbacks: Mapping[str, Any]
    planner: Planner
    epochs: Epochs
    progress: Progress

    def __post_init__(self) -> None:
        self._rates = [learner.rate for learner in self.learners]
        self.rollbacks = 0
        self.rolled_back_to: int | None = None
        self.rolled_back_from: int | None = None
        self._apply({})

    def _apply(self, values: dict[str, Any]) -> None:
        config = with_settings(self.launch_config, values)
        for learner in self.learners:
            learner.configure(config, self.planner.length(config.settings))
        self.env.inbox.quit_after(config.settings.quit_after_minutes)
        self.task.set_loss_weights(config.settings.loss)
        self._values, self.config, self.settings = values, config, config.settings

    def reapply(self) -> None:
        """After a checkpoint was loaded, which brought the values of its own time."""
        self._apply(self._values)

    def change(self, values: Mapping[str, Any]) -> None:
        """Raises `Refusal`, and then nothing has changed."""
        self._refuse_unfit(values)
        loss, old_values, old_config = self.task.loss, self._values, self.config
        before = {rate: self._as_steered(rate) for rate in self._rates}
        weights = (
            copy.deepcopy(loss.state_dict())
            if hasattr(loss, "set_weight") and hasattr(loss, "state_dict")
            else None
        )
        try:
            self._apply(old_values | dict(values))
            for rate, was in before.items():
                rate.follow_change(old_config.flat, self.config.flat, was.configured_lr)
                if not 0 <= (rate.at(self.progress.step + 1) or 0) < math.inf:
                    raise Refusal("that would take the rate out of the range of numbers")
        except (Refusal, ValueError, TypeError, ArithmeticError) as error:
            if weights is not None:
                loss.load_state_dict(weights)
            self._apply(old_values)
            for rate, was in before.items():
                rate.in_scheduler = was.in_scheduler
            raise Refusal(str(error)) from None
        if "nan.detect_anomaly" in values:
            torch.set_anomaly_enabled(self.settings.nan.detect_anomaly)

    def _refuse_unfit(self, values: Mapping[str, Any]) -> None:
        sections, awaited = {key.partition(".")[0] for key in values}, values.get("stop.wait_for")
        for key in values:
            self._refuse_for_learners(key)
        if "loss" in sections and not hasattr(self.task.loss, "set_weight"):
            raise Refusal(
                "only a WeightedLoss, or a loss with set_weight(name, value), can change its weights"
            )
        if awaited is not None and not hasattr(self.callbacks.get(awaited), "done"):
            raise Refusal(f"there is no callback {awaited} with a `done` attribute")

    def _refuse_for_learners(self, key: str) -> None:
        plain = without_turn(key)
        section, _, argument = plain.partition(".")
        if key != plain:
            named(self.learners, key.split(".")[1])
        if section not in ("optimizer", "scheduler"):
            return
        entries = {learner: self.settings.for_turn(learner.turn, section) for learner in self.learners}
        reached = [learner for learner, (own, _) in entries.items() if key == f"{own}.{argument}"]
        if not reached:
            keys = " or ".join(dict.fromkeys(f"{own}.{argument}" for own, _ in entries.values()))
            raise Refusal(f"no turn goes by {key}; set {keys}")
        for learner in reached:
            if entries[learner][1] is None:
                raise Refusal("this run has no scheduler")
            if plain == "optimizer.lr" and not learner.rate.exists:
                raise Refusal(NO_RATE)
            if plain == "optimizer.weight_decay" and "weight_decay" not in learner.optimizer.defaults:
                raise Refusal("this optimizer has no weight decay")

    def change_rate(self, argument: str, turn: str | None = None) -> str:
        """A number is the first turn's new rate, to which the others keep their ratio. Gives the answer."""
        step = self.progress.step + 1
        learners = [learner for learner in named(self.learners, turn) if learner.rate.exists]
        if not learners:
            raise Refusal(NO_RATE)
        chosen = [learner.rate for learner in learners]
        before = [rate.at(step) or 0.0 for rate in chosen]
        if argument == "undo":
            undo(self._rates, self._rates if turn is None else chosen)
        else:
            number, is_factor = parse_rate(argument)
            if not is_factor and not before[0]:
                raise Refusal("the scheduler's rate is 0, and no factor can raise that")
            scale(self._rates, chosen, number if is_factor else number / before[0])
        changes = [(one.suffix, was, one.rate.at(step)) for one, was in zip(learners, before, strict=True)]
        changes = [change for change in changes if change[1] != change[2]] or changes
        words = (f"{suffix} went from {text.rate(was)} to {text.rate(now)}" for suffix, was, now in changes)
        return "the rate" + ", that".join(words)

    def note_rollback(self, step: int) -> None:
        """From the present step to this one."""
        self.rollbacks += 1
        self.rolled_back_to, self.rolled_back_from = step, self.progress.step
        scale(self._rates, self._rates, self.settings.nan.rollback_lr_factor)

    def as_event(self) -> Steered:
        first = self._rates[0]
        return Steered(
            factors=list(first.manual_factors),
            in_scheduler=first.in_scheduler,
            configured_lr=first.configured,
            settings=dict(self._values),
            rollbacks=self.rollbacks,
            rolled_back_to=self.rolled_back_to,
            rolled_back_from=self.rolled_back_from,
            turns={one.turn: self._as_steered(one.rate) for one in self.learners if one.turn},
            splits=self.splitter.splits,
            epoch=self.progress.epoch,
            settled=self.epochs.settled,
        )

    def _as_steered(self, rate: LearningRate) -> SteeredRate:
        next_lr = rate.at(self.progress.step + 1)
        return SteeredRate(list(rate.manual_factors), rate.in_scheduler, rate.configured, next_lr)

    def publish(self) -> None:
        self.env.reporter.next_lr = self._rates[0].at(self.progress.step + 1)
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
        for learner in self.learners:
            rate, was = learner.rate, steered if learner.turn is None else steered.turns[learner.turn]
            rate.manual_factors, rate.in_scheduler = list(was.factors), was.in_scheduler
            if config_then is not None:
                rate.follow_change({**config_then, **steered.settings}, self.config.flat, was.configured_lr)
        if "memory.split" not in changed:
            self.splitter.splits = steered.splits
        self.rollbacks = steered.rollbacks
        self.rolled_back_to, self.rolled_back_from = steered.rolled_back_to, steered.rolled_back_from
