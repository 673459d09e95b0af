"""One training step: forward, backward, one look at the numbers, and the update."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tui_trainer.config.schema import Settings
from tui_trainer.engine.accumulation import Accumulation
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.compute.modes import BufferBackup
from tui_trainer.engine.data.feed import Draw, Window
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.totals import Totals
from tui_trainer.engine.forward import BatchResult, Context, detached
from tui_trainer.engine.optim.gradients import backward, total_norm
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.task import Task
from tui_trainer.run.events import SkipCause


class Outcome(NamedTuple):
    window: Window  # the step's batches
    totals: Totals  # over all ranks
    grad_norm: float  # before clipping
    rate: float | None  # of the first group
    skipped: SkipCause | None
    applied: bool  # False also for a step that had nothing to count
    group_rates: Mapping[str, float] = {}  # if there are several


@dataclass(eq=False)
class Step:
    """Training, `find-lr` and `check` call it, and the diagnosis of a NaN calls its `forward`."""

    env: Environment
    settings: Settings  # of the launch
    task: Task
    learners: list[Learner]  # each takes its turn on the step's batches; usually there is one
    metrics: Metrics
    hooks: Hooks
    progress: Progress

    def __post_init__(self) -> None:
        self._buffers = BufferBackup(self.task.forward)

    def __call__(
        self,
        draw: Callable[[], Window],
        watching: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
        on_skip: Callable[[Outcome], None] = lambda _: None,
    ) -> Outcome | None:
        """None if a stream has run out. `watching` and `on_skip` see the model before callbacks change it."""
        self.progress.begin_step()
        if not self.progress.epoch_steps:
            for learner in self.learners:
                learner.groups.freeze_for(self.progress.current_epoch)
            self.hooks.epoch_start()
        self.task.follow_freezing()
        window, outcome = draw(), None
        if window.draws:
            with watching():
                for learner in self.learners:
                    if (outcome := self._train(learner, window)).skipped:
                        break
            assert outcome is not None
            if outcome.skipped:
                on_skip(outcome)
            self.hooks.step_end(outcome.applied)
        self.progress.end_step(len(window.draws))
        return outcome

    def _train(self, learner: Learner, window: Window) -> Outcome:
        learner.begin_step(self.progress.current_step)  # sets the rate
        self._buffers.take()
        with self.hooks.around_step():
            accumulation = self._forward_and_backward(learner, window)

        gradients = learner.gradients()
        norm = total_norm(gradients, self.env.hardware.device)
        window.prepare_next()  # while the device is still busy
        self.env.seeder.reseed_device("update", self.progress.current_step)  # whether or not that fetched
        totals, grad_norm, correction = accumulation.read(norm)
        loss = totals.loss
        skipped = learner.judge(loss, grad_norm) if totals.count else None
        if skipped or not totals.count:
            self._buffers.restore()
            rate, rates = learner.rate.in_use, learner.groups.rates()
            return Outcome(window, totals, grad_norm, rate, skipped, applied=False, group_rates=rates)

        if correction != 1:
            learner.scale_gradients(correction)
            norm = norm * correction
        if self.hooks.before_update:
            self.hooks.before_update()
            gradients = learner.gradients()
            norm = total_norm(gradients, self.env.hardware.device)
        rate, rates = learner.rate.in_use, learner.groups.rates()
        learner.update(gradients, norm, loss, lambda: self._repeat(learner, window))
        return Outcome(window, totals, grad_norm, rate, None, applied=True, group_rates=rates)

    def _forward_and_backward(self, learner: Learner, window: Window, *, again: bool = False) -> Accumulation:
        learner.zero_grad()
        accumulation = Accumulation(
            self.env, self.settings, () if again else self.metrics.training, learner.scale
        )
        for index, draw, is_last in window:
            with self.task.wrapper.accumulating(is_last):
                batch, context, result = self.forward(draw, index, self.env.ranks.rank, self.task.wrapper)
                backward(accumulation.weigh(result.loss, result.count, draw.padding))
            if not draw.padding:
                result = detached(result)
                if not again:
                    self.hooks.after_batch(batch, result, context)
                if result.output is None:
                    self.metrics.do_without_output(self.env.warn)
                accumulation.add(result)
        return accumulation

    def forward(
        self, draw: Draw, index: int, rank: int, call: Callable[[Any, Context], dict[str, Any]]
    ) -> tuple[Any, Context, BatchResult]:
        """The step's batch number `index`, with the random draws that it has on that rank."""
        batch = self.env.hardware.place_batch(draw.batch)
        context = self.task.context("train", self.progress.epoch_batches + index)
        self.env.seeder.reseed("forward", context.step, index, rank)
        return batch, context, self.task.forward.read(call(batch, context), draw, context)

    def _repeat(self, learner: Learner, window: Window) -> float:
        """For an optimizer that runs the step's batches again, as LBFGS does."""
        accumulation = self._forward_and_backward(learner, window, again=True)
        totals, _, correction = accumulation.read(total_norm([], self.env.hardware.device))
        learner.scale_gradients(correction)
        return totals.loss
