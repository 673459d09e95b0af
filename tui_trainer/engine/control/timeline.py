"""Moves a job along its history: to the start, to a checkpoint at launch, and back while it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tui_trainer.config.changes import new_metrics
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.checkpoints.checkpointer import Checkpointer
from tui_trainer.engine.checkpoints.file import Checkpoint
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.health.guard import Divergence
from tui_trainer.engine.overrides import Overrides
from tui_trainer.engine.plan import Planner
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.start import Start
from tui_trainer.engine.state import JobState
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.events import Launched, Segment, SegmentCause, Steered
from tui_trainer.run.journal import JournalReader

Flat = Mapping[str, Any]


@dataclass(eq=False)
class ConfigChange:
    """Fits a loaded state to a config with other metrics, another `monitor` or another `data.drop_last`."""

    now: Flat  # the launch's config
    default_monitor: str
    metrics: Metrics
    monitor: Monitor
    epochs: Epochs
    planner: Planner

    def adapt(self, then: Flat) -> None:
        """`then` is the config of the checkpoint that has just been loaded."""
        self.epochs.add_metrics(self._new_metrics(then))
        if not self.has_same_monitor(then):
            self._change_monitor(then)
        if then["data.drop_last"] != self.now["data.drop_last"]:
            self.planner.allow_for_other_epochs(is_over=self.epochs.closing)

    def has_same_monitor(self, then: Flat) -> bool:
        """The same figure, computed in the same way, and better in the same direction."""
        monitor = self.monitor
        if self._new_metrics(then) & set(monitor.name.split("/")[1:]):
            return False
        if all(then.get(key) == self.now.get(key) for key in ("monitor.name", "monitor.mode")):
            return True
        name = then.get("monitor.name") or self.default_monitor
        return (name, then.get("monitor.mode") or self.metrics.mode_of(name)) == (monitor.name, monitor.mode)

    def _change_monitor(self, then: Flat) -> None:
        """A monitor that never had a score may have been a typo, and going back from it loses nothing."""
        monitor = self.monitor
        replaced = monitor.replaced or {"config": dict(then), "state": monitor.state_dict()}
        if self.has_same_monitor(replaced["config"]):
            monitor.load_state_dict(replaced["state"])
        else:
            monitor.reset()
            monitor.replaced = replaced
            self.epochs.forget_score()

    def _new_metrics(self, then: Flat) -> set[str]:
        return {self.metrics.names[index] for index in new_metrics(then, self.now)}


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Checkpoint
    path: Path
    cause: SegmentCause
    steered: Steered
    config_then: dict[str, object]  # what `steered` lies on top of


def find_resume_point(store: Store, start: Start) -> ResumePoint | None:
    """None for a run that starts at step 0."""
    folder, named = store.folder, start.checkpoint
    if start.afresh:
        return None
    found = store.newest(healthy=start.healthy) if named is None else (store.storage.read(named), named)
    if found is None:
        return None
    checkpoint, path = found
    steered, config_then = msgspec.convert(checkpoint["steered"], Steered), checkpoint["flat_config"]
    if start.fork:
        return ResumePoint(checkpoint, path, "fork", steered, config_then)
    launch_config = config_then
    for event in JournalReader(folder.journal, [Launched, Steered]):
        if isinstance(event, Launched):
            launch_config = event.config
        # A journal that was cut short knows less than the checkpoint, and a replay makes each change anew.
        elif isinstance(event, Steered) and event.seq > checkpoint["info"]["seq"] and start.script is None:
            steered, config_then = event, launch_config
    newest = folder.checkpoint(max(folder.checkpoint_steps(), default=0))
    is_other = named is not None and not (newest.exists() and newest.samefile(path))
    return ResumePoint(checkpoint, path, "rewind" if is_other else "resume", steered, config_then)


@dataclass(eq=False)
class Timeline:
    env: Environment
    state: JobState
    config_change: ConfigChange
    overrides: Overrides
    checkpointer: Checkpointer
    epochs: Epochs
    hooks: Hooks
    progress: Progress

    def begin(self) -> None:
        self.env.reporter.open_segment(Segment(cause="start", parent=None, inherited=0, epoch=0))
        self.epochs.before_training(self.overrides.settings)
        self._go_on()

    def load(self, point: ResumePoint) -> None:
        """Changes nothing in the folder, so a refusal here leaves the run as it was."""
        checkpoint, steered = point.checkpoint, point.steered
        self.state.check_batch_size(checkpoint)
        if steered.configured_lr is None:  # older runs did not note it
            at_start = checkpoint["state"]["rate"]["configured_at_start"]
            steered = msgspec.structs.replace(steered, configured_lr=at_start * steered.in_scheduler)
        self.overrides.take_over(steered, point.config_then)
        self._load(checkpoint)
        self.state.check_samples(checkpoint)

    def enter(self, checkpoint: Checkpoint, path: Path | None, cause: SegmentCause) -> None:
        """Makes the loaded checkpoint the tip of the surviving line. Without a path it is the run's own."""
        info, with_store = checkpoint["info"], self.checkpointer.with_store
        with_store(lambda store: store.go_to(checkpoint, path or store.folder.checkpoint(info["step"])))
        self.env.reporter.open_segment(
            Segment(
                cause=cause,
                parent=info["segment"],
                inherited=info["seq"],
                step=info["step"],
                epoch=info["epoch"],
            )
        )
        if not self.config_change.has_same_monitor(checkpoint["flat_config"]):
            self._announce_monitor()
        with_store(Store.announce_all)
        self.checkpointer.went_back()
        self._go_on()

    def _announce_monitor(self) -> None:
        monitor = self.config_change.monitor
        old_best = self.checkpointer.with_store(lambda store: store.forget_scores(monitor.best_step))
        outcome = (
            "starts afresh" if monitor.best_step is None else f"is that of step {monitor.best_step} again"
        )
        pinned = "" if old_best is None else f"; step {old_best}, the best until now, is pinned"
        self.env.reporter.say(f"the monitor has changed, so the best {monitor.name} {outcome}{pinned}")

    def rewind(self, step: int) -> None:
        """Raises `Refusal` if the checkpoint cannot be read, and then nothing has changed."""
        checkpoint = self.checkpointer.read(step)
        self._load(checkpoint)
        self.enter(checkpoint, None, "rewind")

    def roll_back(self, divergence: Divergence) -> bool:
        """False if there are no rollbacks left, or nowhere to go."""
        overrides, allowed = self.overrides, self.overrides.settings.nan.rollbacks
        for step in self._resorts() if overrides.rollbacks < allowed else ():
            try:
                checkpoint = self.checkpointer.read(step)
            except Refusal as refusal:  # damaged, or deleted by hand
                self.env.warn(str(refusal))
                continue
            overrides.note_rollback(step)
            self._load(checkpoint)
            self.enter(checkpoint, None, "rollback")
            self.env.reporter.say(
                f"rollback {overrides.rollbacks} of {allowed}, from step {overrides.rolled_back_from} "
                f"to step {step} and a rate of {text.rate(self.env.reporter.next_lr)}: {divergence}",
                "warning",
            )
            return True
        return False

    def _resorts(self) -> list[int]:
        """Healthy steps, in the order to try. A run failed again if it saved none past its last failure."""
        overrides = self.overrides
        steps = self.checkpointer.with_store(
            lambda store: [step for step, info in store.infos.items() if info.healthy]
        )
        steps.sort(reverse=True)
        if not steps or overrides.rolled_back_to is None or steps[0] > (overrides.rolled_back_from or 0):
            return steps
        return [step for step in steps if step < overrides.rolled_back_to] or steps[-1:]

    def _load(self, checkpoint: Checkpoint) -> None:
        self.state.load(checkpoint)
        self.config_change.adapt(checkpoint["flat_config"])
        self.overrides.reapply()

    def _go_on(self) -> None:
        self.overrides.publish()
        self.hooks.start()
        self.progress.restart_clock()
        self.env.timer.restart()
