"""The training loop. `step.py` has the step itself, and `build.py` makes the parts of the job."""

from dataclasses import dataclass

from tui_trainer.engine import ending
from tui_trainer.engine.build import Job
from tui_trainer.engine.checkpoints.checkpointer import Checkpointer
from tui_trainer.engine.control.replay import Replay
from tui_trainer.engine.control.serving import Control
from tui_trainer.engine.control.timeline import Timeline
from tui_trainer.engine.data.feed import Window
from tui_trainer.engine.epochs import is_due
from tui_trainer.engine.health.guard import Divergence
from tui_trainer.engine.health.layers import histograms_of
from tui_trainer.engine.inbox import Interrupted
from tui_trainer.engine.outcome import Outcome
from tui_trainer.engine.plan import reason_to_stop
from tui_trainer.engine.splitting import remedies
from tui_trainer.errors import is_out_of_memory
from tui_trainer.run.outcome import Ending, diverged, stopped_by


@dataclass(eq=False)
class Loop:
    job: Job
    checkpointer: Checkpointer
    timeline: Timeline
    control: Control
    replay: Replay | None

    def run(self) -> Ending:
        try:
            done = self._run()
            self.control.profiler.finish("the launch has ended")
            return done
        finally:
            self.control.profiler.abandon("the run has failed")

    def _run(self) -> Ending:
        while True:
            try:
                return self._train()
            except Divergence as divergence:  # a streak of skipped steps, or a spike
                rolled_back = self.replay is None and self.timeline.roll_back(divergence)
                if not rolled_back and divergence.fatal:
                    return diverged(str(divergence))
            except Exception as error:
                if is_out_of_memory(error):
                    error.add_note(remedies(self.job.settings))
                raise

    def _train(self) -> Ending:
        job = self.job
        while True:
            self._settle()
            self.checkpointer.save_if_due()
            request = self.control.serve()  # keys, signals and `ctl`
            if request is not None and request.action == "quit":
                return ending.leave(job, self.checkpointer, request)
            if not job.epochs.settled:  # a rewind led to a checkpoint from before its evaluation
                continue
            if done := reason_to_stop(job.settings, job.progress, job.monitor, job.learner.rate):
                return self._finish(done)
            if request is not None:
                return self._finish(stopped_by(request.source))
            self._take_step()

    def _take_step(self) -> None:
        job, settings, profiler = self.job, self.job.settings, self.control.profiler
        if profiler.asked_by is not None:
            profiler.before_step()
        outcome = job.step(self._draw, job.layers.watching, self._on_skip, self._on_undone)
        job.env.inbox.end_if_abandoned()
        if outcome is None:  # a stream has run out
            job.epochs.after_last_step(settings)
            return
        board = settings.log.tensorboard
        if board and is_due(job.progress.step, board.histograms_every_steps) and job.env.ranks.leads:
            job.env.reporter.emit(histograms_of(job.task.model, outcome.applied), job.progress.step)
        job.epochs.after_step(outcome, settings)
        if job.env.timer.end_step():
            job.env.reporter.emit(job.env.timer.take())
        if profiler.asked_by is not None:
            profiler.after_step()
        job.guard.review(outcome, settings.nan)

    def _draw(self) -> Window:
        job, train = self.job, self.job.settings.train
        last = train.steps or (train.epochs or 0) * (train.steps_per_epoch or 0)  # a queue may have no more
        cycle = train.steps_per_epoch is not None
        is_last = job.progress.current_step == last
        return job.data.window(train.accumulate, cycle=cycle, is_last=is_last, timer=job.env.timer)

    def _on_skip(self, outcome: Outcome) -> None:
        self.job.layers.hurry()
        self.job.guard.diagnose(outcome, self.job.settings.nan)

    def _on_undone(self, error: Exception) -> None:
        """When another rank runs out of memory, all that this one sees is a broken collective."""
        if is_out_of_memory(error) or self.job.env.ranks.size > 1:
            self.job.task.forward.zero_grad()
            self.checkpointer.save_before_failing(error)

    def _settle(self) -> None:
        """The evaluations and the epoch's end that the last step calls for."""
        job = self.job
        if self.replay is not None:
            self.replay.play()
        try:
            while not job.epochs.settled:
                self.control.profiler.look_away()
                job.epochs.settle(job.overrides.config)
        except Interrupted:
            pass
        except Exception as error:
            if job.epochs.can_fail_whole:
                self.checkpointer.save_before_failing(error)
            raise
        if self.replay is not None:
            self.replay.play()
        job.env.reporter.next_lr = job.learner.rate.at(job.progress.step + 1)

    def _finish(self, done: Ending) -> Ending:
        self.control.profiler.look_away()
        try:
            return ending.finish(self.job, self.checkpointer, done)
        except Interrupted:  # it began by saving
            return ending.left(self.control.take_quit(), self.checkpointer.error)
