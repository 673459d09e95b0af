"""The training loop. `step.py` has the step itself."""

import contextlib
import time

from tui_trainer.engine import ending
from tui_trainer.engine.checkpoints.checkpointer import Keeper
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.control.inbox import Interrupted
from tui_trainer.engine.control.replay import Replay
from tui_trainer.engine.control.serving import Control
from tui_trainer.engine.control.steering import Steering
from tui_trainer.engine.control.timeline import Timeline
from tui_trainer.engine.data.window import Window
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.health.guard import Guard, Trouble
from tui_trainer.engine.health.histograms import log_histograms_if_due
from tui_trainer.engine.health.layers import LayerWatch, summarise
from tui_trainer.engine.job import Job
from tui_trainer.engine.origin import Script
from tui_trainer.engine.step import Outcome, Stepper
from tui_trainer.engine.stopping import reason_to_stop
from tui_trainer.engine.timing import Timer
from tui_trainer.errors import Refusal
from tui_trainer.run.outcome import DIVERGED, STOPPED_BY, Ending


class Loop:
    def __init__(self, job: Job, store: Store | None, script: Script | None = None) -> None:
        self._job = job
        steering = Steering(job)
        self.keeper = Keeper(job, store, steering)
        self.timeline = Timeline(job, self.keeper, steering)
        self._epochs = Epochs(job, self.keeper)
        self.control = Control(job, self.keeper, steering, self.timeline, self._epochs)
        self._replay = None if script is None else Replay(script, job, steering, self.control)
        self._stepper, self._guard = Stepper(job), Guard(job)
        self._layers, self._timer = LayerWatch(job), Timer(job, self.keeper, self._epochs)
        self._frozen_for: int | None = None

    def run(self) -> Ending:
        while True:
            try:
                return self._train()
            except Trouble as trouble:
                rolled_back = self._replay is None and self.timeline.roll_back(trouble)
                if not rolled_back and trouble.fatal:
                    return Ending("diverged", str(trouble), DIVERGED)

    def _train(self) -> Ending:
        job, keeper, control = self._job, self.keeper, self.control
        while True:
            if self._replay is not None:
                self._replay.play()
            if job.progress.owed:
                self._settle()
                if self._replay is not None:
                    self._replay.play()
            keeper.save_if_due()
            control.serve()
            if control.quit is not None:
                return ending.leave(job, keeper, control.quit)
            if job.progress.owed:  # a rewind led to a checkpoint from before its evaluation
                continue
            if (reason := reason_to_stop(job)) is not None:
                return self._finish(reason)
            if control.stop is not None:
                return self._finish(f"{STOPPED_BY} {control.stop.source}")
            self._take_step()

    def _settle(self) -> None:
        try:
            self._epochs.settle()
        except Interrupted:
            pass
        except Exception:
            # The step before is whole, so a fault in the evaluation code need not cost an epoch.
            if self._job.ranks.size == 1 and self._job.progress.owed[0] != "epoch":
                self.keeper.save_now()
            raise

    def _finish(self, reason: str) -> Ending:
        try:
            return ending.finish(self._job, self.keeper, self._epochs, reason)
        except Interrupted:
            self.control.quit = next(
                command for command in self._job.inbox.pending if command.action == "quit"
            )
            self._job.inbox.pending.remove(self.control.quit)
            return ending.left(self.control.quit, self.keeper.error)  # `finish` began by saving

    def _take_step(self) -> None:
        job, progress, train = self._job, self._job.progress, self._job.settings.train
        job.stepping = True
        self._prepare_epoch()
        job.refresh_data()
        window = Window(job.data.train, train.accumulate, cycle=train.steps_per_epoch is not None)
        if not window.draws:
            return self._end_stream()
        job.schedule.warn_if_past_end()
        rate = job.rate.apply(progress.step + 1)
        with self._layers.watching() if time.monotonic() >= self._layers.due else contextlib.nullcontext():
            outcome = self._stepper.step(window)
        if outcome.skipped:
            self._layers.hurry()
        diagnosed = self._guard.diagnose(window, outcome) if outcome.skipped else None
        job.hooks.step_end(outcome.applied)
        job.stepping = False

        self._record(window, outcome, rate)
        log_histograms_if_due(job, outcome.applied)
        if job.schedule.interval == "step":
            job.schedule.tick()
        job.reporter.next_lr = job.rate.at(progress.step + 1)
        self._epochs.note_step()
        return self._guard.review(outcome, diagnosed)

    def _prepare_epoch(self) -> None:
        job, epoch = self._job, self._job.progress.epoch + 1
        if epoch != self._frozen_for:
            if changed := job.optimization.freeze_for(epoch):
                self._stepper.rewrap()
            if changed or self._frozen_for is None:
                job.reporter.emit(summarise(job.model))
            self._frozen_for = epoch
        if not job.progress.epoch_steps:
            job.hooks.epoch_start()

    def _end_stream(self) -> None:
        self._job.stepping = False
        if not self._job.progress.epoch_steps:
            raise Refusal(f"data.train gives no batch in epoch {self._job.progress.epoch + 1}")
        self._epochs.note_epoch_end()

    def _record(self, window: Window, outcome: Outcome, rate: float) -> None:
        job, progress, metrics = self._job, self._job.progress, self._job.metrics.training
        progress.step += 1
        progress.epoch_steps += 1
        progress.epoch_batches += len(window.draws)
        progress.row["lr"] = rate
        if outcome.skipped != "loss":
            progress.totals.add(outcome.totals, metrics)
        values = outcome.totals.values("train", metrics)
        values["lr"], values["grad_norm"] = rate, outcome.grad_norm
        if job.logged:
            progress.row |= job.logged
            values |= job.take_logged()
        job.reporter.log_step(
            progress.step, progress.epoch + 1, outcome.totals.samples, progress.clock(), values
        )
        self.keeper.unsaved = True
        self._timer.add(window.waited)
