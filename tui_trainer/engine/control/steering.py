"""All that was changed by hand or by a rollback. Neither a resume nor a rewind undoes it."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from tui_trainer.config import diff
from tui_trainer.config.changes import with_settings
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.engine.job import Job
from tui_trainer.engine.optim.rate import taken_up_by_scheduler
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Steered

_UNDO_DEPTH = 50


class Steering:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.factors = [1.0]
        self.settings: dict[str, Any] = {}
        self.rollbacks = 0
        self.rolled_back_to: int | None = None
        self.rolled_back_from: int | None = None

    def snapshot(self) -> Steered:
        progress = self._job.progress
        return Steered(
            factors=list(self.factors),
            settings=dict(self.settings),
            rollbacks=self.rollbacks,
            rolled_back_to=self.rolled_back_to,
            rolled_back_from=self.rolled_back_from,
            in_scheduler=self._job.rate.in_scheduler,
            configured_lr=self._job.rate.configured,
            epoch=progress.epoch,
            settled=not progress.owed,
        )

    def publish(self) -> None:
        job = self._job
        job.rate.manual = self.factors[-1]
        job.reporter.next_lr = job.rate.at(job.progress.step + 1)
        job.reporter.emit(self.snapshot())
        job.reporter.emit(job.plan())

    def take_over(self, steered: Steered, config_then: Mapping[str, Any] | None = None) -> None:
        """A key that the config has changed since then follows the config."""
        changes = [] if config_then is None else diff(config_then, self._job.launch_config.flat)
        changed = {change.key for change in changes}
        settings = {key: value for key, value in steered.settings.items() if key not in changed}
        flat = self._job.launch_config.flat
        if flat.get("loss._target_") == "WeightedLoss":  # its checkpoints would bring a dropped weight back
            dropped = (change.key for change in changes if change.new is None)
            settings |= {key: 1.0 for key in dropped if re.fullmatch(r"loss\.weights\.[^.]+", key)}
        self._configure(settings)
        before = {} if config_then is None else {**config_then, **steered.settings}
        self._job.rate.in_scheduler = steered.in_scheduler * taken_up_by_scheduler(
            before, self._job.config.flat, steered.configured_lr, self._job.rate.configured
        )
        self.factors, self.rollbacks = list(steered.factors), steered.rollbacks
        self.rolled_back_to, self.rolled_back_from = steered.rolled_back_to, steered.rolled_back_from

    def scale_rate(self, factor: float) -> None:
        scaled = self.factors[-1] * factor
        if not 0 < scaled < float("inf"):
            raise Refusal("that would take the rate out of the range of numbers")
        self.factors = [*self.factors[-_UNDO_DEPTH:], scaled]

    def undo_rate(self) -> None:
        if len(self.factors) == 1:
            raise Refusal("there is no change of the rate to undo")
        self.factors.pop()

    def change_settings(self, values: Mapping[str, Any]) -> None:
        """Raises `Refusal`, and then nothing has changed."""
        job = self._job
        if "optimizer.weight_decay" in values and "weight_decay" not in job.optimization.optimizer.defaults:
            raise Refusal("this optimizer has no weight decay")
        if any(key.startswith("loss.") for key in values) and not hasattr(job.loss, "set_weight"):
            raise Refusal(
                "only a WeightedLoss, or a loss with set_weight(name, value), can change its weights"
            )
        if (name := values.get("stop.wait_for")) is not None and not hasattr(
            job.hooks.callbacks.get(name), "done"
        ):
            raise Refusal(f"there is no callback {name} with a `done` attribute")
        if any(key.startswith("scheduler.") for key in values) and job.settings.scheduler is None:
            raise Refusal("this run has no scheduler")
        before, settings, in_scheduler = job.config, self.settings, job.rate.in_scheduler
        rate = job.rate.configured
        weights = snapshot(job.loss.state_dict()) if hasattr(job.loss, "state_dict") else None
        try:
            self._configure(settings | dict(values))
            job.rate.in_scheduler *= taken_up_by_scheduler(
                before.flat, job.config.flat, rate, job.rate.configured
            )
            if not 0 <= job.rate.at(job.progress.step + 1) < float("inf"):
                raise Refusal("that would take the rate out of the range of numbers")
        except (Refusal, ValueError, TypeError, ArithmeticError) as error:
            if weights is not None:
                job.loss.load_state_dict(restored(weights))
            job.configure(before)
            self.settings, job.rate.in_scheduler = settings, in_scheduler
            raise Refusal(str(error)) from None
        if "nan.detect_anomaly" in values:
            torch.set_anomaly_enabled(job.settings.nan.detect_anomaly)

    def _configure(self, settings: dict[str, Any]) -> None:
        self._job.configure(with_settings(self._job.launch_config, settings))
        self.settings = settings
