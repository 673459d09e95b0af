"""What happens between steps by schedule: evaluations, the monitor, and the end of an epoch."""

import difflib
import time
from collections.abc import Mapping
from typing import Literal

from tui_trainer.engine.adapting import reset_plateau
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
                    self._score_start()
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
        metrics = [
            metric for metric in self._job.metrics.training if metric.name not in progress.late_metrics
        ]
        means = progress.totals.values("train", metrics)
        return {name: value for name, value in progress.row.items() if name == "lr"} | means | progress.row

    def _score_start(self) -> None:
        """Training may never beat the weights that it starts from, so they compete for `best.pt`."""
        job = self._job
        values = self.evaluate("start", job.data.val)
        value = job.ranks.share(lambda: values.get(job.monitor.name))
        if value is not None and job.monitor.compete(value, job.progress.step):
            self._announce_best(value)

    def _consult_monitor(self) -> None:
        job, progress, monitor = self._job, self._job.progress, self._job.monitor
        awaited = job.settings.stop.wait_for
        row, target_counts = job.ranks.share(  # what a callback logs may differ by rank
            lambda: (self.row(), awaited is None or bool(job.hooks.callbacks[awaited].done))
        )
        if (value := self._monitored(row)) is not None:
            if monitor.replaced is not None:
                reset_plateau(job.schedule.scheduler)
            if monitor.record(value, progress.step, target_counts=target_counts):
                self._announce_best(value)
            job.schedule.report(value)
        progress.evaluated_at = progress.step

    def _monitored(self, row: Mapping[str, float]) -> float | None:
        """None for a training metric that has missed a part of this epoch."""
        job, name = self._job, self._job.monitor.name
        if name in row:
            return row[name]
        if name.startswith("train/") and name.split("/")[1] in job.progress.late_metrics:
            return None
        if name.startswith("train/") and not job.progress.totals.count:
            return float("nan")  # every step was skipped
        self._keeper.save_now()  # all ranks get here together, and the run goes on once the name is mended
        raise missing_monitor(job, row)

    def _announce_best(self, value: float) -> None:
        job = self._job
        job.reporter.emit(NewBest(epoch=job.progress.current_epoch, name=job.monitor.name, value=value))
        self._keeper.wanted = True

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
