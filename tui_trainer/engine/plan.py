"""How long a run is, and why it ends. Both follow from the settings, so a raised limit just works."""

import math
from dataclasses import dataclass

from tui_trainer.config.schema import Settings
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.optim.rate import LearningRate
from tui_trainer.engine.optim.schedule import Length
from tui_trainer.engine.progress import Progress
from tui_trainer.run import text
from tui_trainer.run.commands import Action
from tui_trainer.run.events import Mode, Plan
from tui_trainer.run.outcome import Ending, finished

_DEFAULT_EPOCHS = 10


@dataclass(eq=False)
class Planner:
    env: Environment
    feed: Feed
    progress: Progress
    monitor: Monitor
    modes: dict[str, Mode]  # which way each metric is better
    actions: tuple[Action, ...]  # the commands that this launch offers
    first_epoch_steps: int | None  # schedules count on it, since a data set may shrink later
    surplus_steps: int = 0  # what the epochs before a change of `drop_last` took beyond their length now

    def length(self, settings: Settings) -> Length:
        """For schedules."""
        per_epoch = self.first_epoch_steps
        return Length(*run_length(settings, per_epoch, self.surplus_steps), per_epoch)

    def allow_for_other_epochs(self, *, is_over: bool) -> None:
        """So that a schedule still ends with the run, though the epochs so far had another length."""
        progress = self.progress
        steps, epochs = progress.step - (0 if is_over else progress.epoch_steps), progress.epoch + is_over
        if self.first_epoch_steps is not None:
            self.surplus_steps = steps - epochs * self.first_epoch_steps

    def plan(self, settings: Settings) -> Plan:
        """By the data set's present length."""
        progress, monitor, per_epoch = self.progress, self.monitor, steps_per_epoch(settings, self.feed)
        total_steps, total_epochs = run_length(settings, per_epoch, self.surplus_steps)
        if per_epoch is not None and (epochs := _epoch_limit(settings)) is not None:
            ahead = progress.step - progress.epoch_steps + (epochs - progress.epoch) * per_epoch
            total_steps = min(ahead, settings.train.steps or ahead)
        return Plan(
            total_steps=total_steps,
            total_epochs=total_epochs,
            steps_per_epoch=per_epoch,
            monitor=monitor.name,
            has_best=monitor.best is not None,
            modes=self.modes | {monitor.name.rpartition("/")[2]: monitor.mode},
            device=str(self.env.hardware.device),
            precision=settings.precision,
            actions=self.actions,
        )


def steps_per_epoch(settings: Settings, feed: Feed) -> int | None:
    if settings.train.steps_per_epoch is not None:
        return settings.train.steps_per_epoch
    batches = feed.batches_per_pass()
    return math.ceil(batches / settings.train.accumulate) if batches else None


def run_length(settings: Settings, per_epoch: int | None, surplus: int = 0) -> tuple[int | None, int | None]:
    """In steps and in epochs, where known. The limit that comes first counts."""
    steps, epochs = settings.train.steps, _epoch_limit(settings)
    if per_epoch is None:
        return steps, epochs
    steps = min(limit for limit in (steps, epochs and epochs * per_epoch + surplus) if limit)
    return steps, math.ceil((steps - surplus) / per_epoch)


def reason_to_stop(
    settings: Settings, progress: Progress, monitor: Monitor, rate: LearningRate
) -> Ending | None:
    stop = settings.stop
    if progress.epoch >= stop.min_epochs:
        if stop.target is not None and monitor.has_reached(stop.target):
            return finished("target", f"{monitor.name} reached its target of {stop.target:g}")
        if stop.patience is not None and monitor.waited >= stop.patience:
            waited = text.plural(monitor.waited, "evaluation")
            return finished(
                "patience", f"stopped early: no better {monitor.name} in {waited} (stop.patience)"
            )
        if stop.min_lr is not None and (low := rate.fallen_to(stop.min_lr)) is not None:
            return finished("min_lr", f"the scheduler's rate fell to {text.rate(low)} (stop.min_lr)")
    if (steps := settings.train.steps) is not None and progress.step >= steps:
        return finished("limit", f"reached the limit of {text.plural(steps, 'step')}")
    if (epochs := _epoch_limit(settings)) is not None and progress.epoch >= epochs:
        return finished("limit", f"reached the limit of {text.plural(epochs, 'epoch')}")
    return None


def _epoch_limit(settings: Settings) -> int | None:
    train = settings.train
    return _DEFAULT_EPOCHS if train.epochs is None and train.steps is None else train.epochs
