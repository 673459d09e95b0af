"""Everything that a config describes, built; and the one list of what a checkpoint saves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tui_trainer.config import Config
from tui_trainer.config.schema import Settings
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.control.inbox import Inbox
from tui_trainer.engine.data.fetch import Share
from tui_trainer.engine.data.sets import Data, is_stream
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.forward import Context, Forward
from tui_trainer.engine.health.streaks import Health
from tui_trainer.engine.optim.gradients import LossScale
from tui_trainer.engine.optim.optimizers import Optimization
from tui_trainer.engine.optim.rate import LearningRate
from tui_trainer.engine.optim.schedule import Schedule
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.progress import Progress
from tui_trainer.run.events import Plan
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.write.reporter import Reporter

_DEFAULT_EPOCHS = 10


@dataclass(kw_only=True)
class Job:
    launch_config: Config
    config: Config  # with the live settings on top
    settings: Settings
    folder: RunFolder
    reporter: Reporter
    ranks: Ranks
    inbox: Inbox
    hardware: Hardware
    seeder: Seeder
    fresh: bool
    data: Data
    first_epoch_steps: int | None  # schedules count on it, since a data set may shrink later
    model: nn.Module
    loss: Any
    step_function: Any
    forward: Forward
    metrics: Metrics
    monitor: Monitor
    scale: LossScale
    progress: Progress = field(default_factory=Progress)
    health: Health = field(default_factory=Health)
    # Callbacks are set up on all of the above, before these exist.
    hooks: Hooks = field(init=False)
    optimization: Optimization = field(init=False)
    schedule: Schedule = field(init=False)
    rate: LearningRate = field(init=False)
    # Left here by callbacks, for the loop to pick up.
    logged: dict[str, float] = field(default_factory=dict)
    data_is_stale: bool = False
    stepping: bool = False

    def stateful(self) -> dict[str, Any]:
        """In the order of loading: data sets before their feed, the optimizer before its schedule."""
        data = self.data
        sets = {"train": data.whole} | {name: feed.dataset for name, feed in (data.val | data.test).items()}
        own_sets = {
            name: one for name, one in sets.items() if not is_stream(one) and not isinstance(one, Share)
        }
        parts = {
            "model": self.model,
            "loss": self.loss,
            "step": self.step_function,
            **{f"data/{name}": dataset for name, dataset in own_sets.items()},
            **{f"callbacks/{name}": callback for name, callback in self.hooks.callbacks.items()},
            "feed": data.train,
            "optimizer": self.optimization,
            "schedule": self.schedule,
            "rate": self.rate,
            "scale": self.scale,
            "health": self.health,
            "monitor": self.monitor,
            "progress": self.progress,
        }
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def context(self, split: str, batch_index: int, module: nn.Module | None = None) -> Context:
        progress, training = self.progress, split == "train"
        return Context(
            progress.step + training,
            progress.epoch + 1 if training else progress.current_epoch,
            training,
            split,
            batch_index,
            self.hardware.device,
            self.folder.path,
            self.loss,
            self.model if module is None else module,
        )

    def configure(self, config: Config) -> None:
        """Take on the settings that can change in a running job. Safe to repeat, also after a load."""
        settings = config.settings
        length = run_length(settings, self.first_epoch_steps, self.progress.surplus_steps)
        self.schedule.configure(config, *length)
        self.rate.configure(settings)
        self.inbox.quit_after(settings.quit_after_minutes)
        defaults = self.optimization.optimizer.defaults
        if isinstance(settings.optimizer, Mapping) and "weight_decay" in defaults:
            decay = settings.optimizer.get("weight_decay")
            if isinstance(decay, int | float) or settings.groups or len(self.optimization.groups) == 1:
                self.optimization.set_weight_decay(
                    decay if isinstance(decay, int | float) else defaults["weight_decay"]
                )
        if isinstance(settings.loss, Mapping) and hasattr(self.loss, "set_weight"):
            for name, weight in (settings.loss.get("weights") or {}).items():
                if isinstance(weight, int | float):
                    self.loss.set_weight(name, weight)
        self.config, self.settings = config, settings

    def plan(self) -> Plan:
        """By the data set's present length."""
        progress, train = self.progress, self.settings.train
        per_epoch = steps_per_epoch(self.settings, self.data)
        total_steps, total_epochs = run_length(self.settings, per_epoch, progress.surplus_steps)
        if per_epoch is not None and (epochs := epoch_limit(self.settings)) is not None:
            ahead = progress.step - progress.epoch_steps + (epochs - progress.epoch) * per_epoch
            total_steps = min(ahead, train.steps or ahead)
        return Plan(
            total_steps=total_steps,
            total_epochs=total_epochs,
            steps_per_epoch=per_epoch,
            monitor=self.monitor.name,
            has_best=self.monitor.best is not None,
            modes=self.metrics.modes | {self.monitor.name.rpartition("/")[2]: self.monitor.mode},
            device=str(self.hardware.device),
            precision=self.settings.precision,
        )

    def take_logged(self) -> dict[str, float]:
        logged, self.logged = self.logged, {}
        return logged

    def refresh_data(self) -> None:
        if self.data_is_stale:
            self.data_is_stale = False
            for feed in self.data.feeds():
                feed.data_changed()


def epoch_limit(settings: Settings) -> int | None:
    train = settings.train
    return _DEFAULT_EPOCHS if train.epochs is None and train.steps is None else train.epochs


def steps_per_epoch(settings: Settings, data: Data) -> int | None:
    if settings.train.steps_per_epoch is not None:
        return settings.train.steps_per_epoch
    batches = data.train.batches_per_pass()
    return math.ceil(batches / settings.train.accumulate) if batches else None


def run_length(settings: Settings, per_epoch: int | None, surplus: int = 0) -> tuple[int | None, int | None]:
    """In steps and in epochs, where known. The limit that comes first counts."""
    steps, epochs = settings.train.steps, epoch_limit(settings)
    if per_epoch is None:
        return steps, epochs
    steps = min(limit for limit in (steps, epochs and epochs * per_epoch + surplus) if limit)
    return steps, math.ceil((steps - surplus) / per_epoch)
