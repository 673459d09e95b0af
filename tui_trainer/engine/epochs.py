"""What happens between steps by schedule: evaluations, the monitor, and the end of an epoch."""

import difflib
import time
from collections.abc import Mapping
from typing import Literal

from tui_trainer.engine.checkpoints.checkpointer import Keeper
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.data.sets import preview
from tui_trainer.engine.evaluation.evaluator import evaluate
from tui_trainer.engine.job import Job
from tui_trainer.run.events import EpochEnded, Evaluated, NewBest

Cause = Literal["schedule", "start", "request", "quick", "end", "test"]
_ACTIVITIES = {"test": "testing", "quick": ""}


class Epochs:
    def __init__(self, job: Job, keeper: Keeper) -> None:
        self._job, self._keeper = job, keeper
        self._plan = job.plan()
        self.evaluating_seconds = 0.0

    def note_step(self) -> None:
        """Lists what the step just taken calls for."""
        job, step = self._job, self._job.progress.step
        evaluation, owed = job.settings.evaluation, job.progress.owed
        if _is_due(step, evaluation.quick_every_steps) and job.data.val:
            owed.append("quick")
        if _is_due(step, evaluation.every_steps):
            owed.append("schedule")
        if _is_due(step, job.settings.checkpoint.every_steps):
            self._keeper.wanted = True
        per_epoch = job.settings.train.steps_per_epoch
        if job.data.train.pass_is_over if per_epoch is None else job.progress.epoch_steps >= per_epoch:
            self.note_epoch_end()

    def note_epoch_end(self) -> None:
        job, progress = self._job, self._job.progress
        job.hooks.epoch_end()
        progress.row |= self.publish_logged()
        is_due = _is_due(progress.epoch + 1, job.settings.evaluation.every_epochs)
        if is_due and "schedule" not in progress.owed and progress.evaluated_at != progress.step:
            progress.owed.append("schedule")
        progress.owed.append("epoch")

    def settle(self) -> None:
        """Does what is owed. Raises `Interrupted`, and then the rest is still owed."""
        job, progress = self._job, self._job.progress
        while progress.owed:
            match progress.owed[0]:
                case "start":
                    self.evaluate("start", job.data.val)
                case "quick":
                    self.evaluate("quick", {"quick": preview(next(iter(job.data.val.values())))})
                case "schedule":
                    progress.row |= self.evaluate("schedule", job.data.val)
                    self._consult_monitor()
                case "epoch":
                    self._close_epoch()
            del progress.owed[0]
            self._keeper.unsaved = True
        job.reporter.next_lr = job.rate.at(progress.step + 1)

    def evaluate(self, cause: Cause, feeds: Mapping[str, Feed]) -> dict[str, float]:
        job, began = self._job, time.perf_counter()
        job.reporter.activity = _ACTIVITIES.get(cause, "evaluating")
        try:
            values = evaluate(job, feeds) | job.take_logged() if feeds else {}
        finally:
            job.reporter.activity = ""
            self.evaluating_seconds += time.perf_counter() - began
        if values:
            epoch, seconds = job.progress.current_epoch, job.progress.clock()
            job.reporter.emit(Evaluated(epoch=epoch, seconds=seconds, cause=cause, values=values))
        return values

    def publish_logged(self) -> dict[str, float]:
        """What callbacks logged outside a step."""
        job, progress = self._job, self._job.progress
        if values := job.take_logged():
            job.reporter.emit(
                Evaluated(
                    epoch=progress.current_epoch, seconds=progress.clock(), cause="callback", values=values
                )
            )
        return values

    def row(self) -> dict[str, float]:
        """The epoch under way, as the epoch table shows it."""
        progress = self._job.progress
        means = progress.totals.values("train", self._job.metrics.training)
        return {name: value for name, value in progress.row.items() if name == "lr"} | means | progress.row

    def monitored(self, values: Mapping[str, float]) -> float:
        job, name = self._job, self._job.monitor.name
        if name in values:
            return values[name]
        if name.startswith("train/") and not job.progress.totals.count:
            return float("nan")  # every step was skipped
        raise missing_monitor(job, values)

    def _consult_monitor(self) -> None:
        job, progress = self._job, self._job.progress
        awaited = job.settings.stop.wait_for
        value, target_counts = job.ranks.share(  # what a callback logs may differ by rank
            lambda: (self.monitored(self.row()), awaited is None or bool(job.hooks.callbacks[awaited].done))
        )
        progress.evaluated_at = progress.step
        if job.monitor.record(value, progress.step, target_counts=target_counts):
            job.reporter.emit(NewBest(epoch=progress.current_epoch, name=job.monitor.name, value=value))
            self._keeper.wanted = True
        job.schedule.report(value)

    def _close_epoch(self) -> None:
        job, progress, settings = self._job, self._job.progress, self._job.settings
        job.reporter.emit(EpochEnded(epoch=progress.epoch + 1, values=self.row(), seconds=progress.clock()))
        progress.close_epoch()
        if job.schedule.interval == "epoch":
            job.schedule.tick()
        job.refresh_data()
        if settings.train.steps_per_epoch is None:
            job.data.train.next_pass()
        if (plan := job.plan()).steps_per_epoch != self._plan.steps_per_epoch:
            self._plan = plan
            job.reporter.emit(plan)
        checkpoint = settings.checkpoint
        if any(
            _is_due(progress.epoch, every)
            for every in (checkpoint.every_epochs, checkpoint.keep_every_epochs)
        ):
            self._keeper.wanted = True


def missing_monitor(job: Job, logged: Mapping[str, float]) -> Exception:
    name = job.monitor.name
    nearest = "".join(
        f"; did you mean {match}?" for match in difflib.get_close_matches(name, list(logged), 1)
    )
    return job.config.error(
        "monitor", f"nothing logs {name}. There is {', '.join(logged) or 'nothing'}{nearest}"
    )


def _is_due(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0
