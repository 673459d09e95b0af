"""One training step: forward, backward, one look at the numbers, and the update."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tui_trainer.config.schema import Settings
from tui_trainer.engine.accumulation import Accumulation
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.compute.modes import BufferBackup
from tui_trainer.engine.data.feed import Draw, Window
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.forward import Again, BatchResult, Context, Pass, detached
from tui_trainer.engine.optim.gradients import total_norm
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.outcome import Outcome
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.splitting import Splitter
from tui_trainer.engine.task import Task

Forwarded = tuple[Any, Context, BatchResult]  # the batch on its device, and what came of it


@dataclass(eq=False)
class Step:
    """Training, `find-lr` and `check` call it, and the diagnosis of a NaN calls its `forward`."""

    env: Environment
    settings: Settings  # of the launch
    task: Task
    learners: list[Learner]  # each takes its turn on the step's batches; usually there is one
    splitter: Splitter
    metrics: Metrics
    hooks: Hooks
    progress: Progress

    def __post_init__(self) -> None:
        self._enter = self.env.timer.enter  # a phase, which the time from then on counts towards
        self._buffers = {learner: BufferBackup(self.task.forward) for learner in self.learners}
        self._shared: defaultdict[tuple[int, int], dict[str, Any]] = defaultdict(dict)  # by batch and piece
        self._undo: BufferBackup | None = None  # while the step has changed nothing but the buffers

    def __call__(
        self,
        draw: Callable[[], Window],
        watching: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
        on_skip: Callable[[Outcome], None] = lambda _: None,
        on_undone: Callable[[Exception], None] = lambda _: None,
    ) -> Outcome | None:
        """None if a stream has run out. `watching` and `on_skip` see the model before callbacks change it.

        If it fails, and could be taken back whole, `on_undone` hears of that first.
        """
        self.progress.begin_step()
        if not self.progress.epoch_steps:
            for learner in self.learners:
                learner.groups.freeze_for(self.progress.current_epoch)
            self.hooks.epoch_start()
        self.task.follow_freezing()
        window, outcome = draw(), None
        self.env.inbox.end_if_abandoned()
        self._enter("forward" if window.draws else "other")
        if window.draws:
            for learner in self.learners:
                learner.begin_step(self.progress.current_step)  # sets the rate
            self.task.wrapper.share_buffers()
            try:
                with watching():
                    if self.task.turns is None:
                        outcome = self._train(self.learners[0], window, self.metrics.training, is_first=True)
                    else:
                        outcome = self._take_turns(window)
                    self._enter("other")
            except Exception as error:
                if self._take_back(window):
                    on_undone(error)
                raise
            if outcome.skipped:
                on_skip(outcome)
            self.hooks.step_end(outcome.applied)
        self.progress.end_step(len(window.draws))
        return outcome

    def _train(self, learner: Learner, window: Window, metrics: Sequence[Any], *, is_first: bool) -> Outcome:
        buffers = self._buffers[learner]
        buffers.take()
        self._undo = buffers if is_first else None
        while True:
            try:
                with self.hooks.around_step():
                    accumulation = self._forward_and_backward(learner, window, metrics)
                break
            except Again:  # in smaller pieces, or uncompiled
                buffers.restore()

        gradients = learner.gradients()
        norm = total_norm(gradients, self.env.hardware.device)
        window.prepare_next()  # while the device is still busy
        self.env.seeder.reseed_device("update", self.progress.current_step)  # whether or not that fetched
        totals, grad_norm, correction = accumulation.read(norm)
        self._enter("update")
        self._undo = None
        self.env.inbox.end_if_abandoned()
        loss = totals.loss
        skipped = learner.judge(loss, grad_norm) if totals.count else None
        if skipped or not totals.count:
            buffers.restore()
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

    def _forward_and_backward(
        self, learner: Learner, window: Window, metrics: Sequence[Any], *, again: bool = False
    ) -> Accumulation:
        splitter = self.splitter
        accumulation = Accumulation(self.env, self.settings, metrics, learner.scale, splitter.pieces())
        learner.zero_grad()
        passes = self._passes(learner, window, accumulation)
        if splitter.is_auto and self.hooks.sees_batches:  # callbacks must not see an attempt that fails
            self._count_in(splitter.attempt(lambda: list(passes)), accumulation, again)
        else:
            splitter.attempt(lambda: self._count_in(passes, accumulation, again))
        self._enter("backward")  # which ends when the gradients are there, on all ranks
        self.task.wrapper.average(learner.groups.parameters)
        return accumulation

    def _passes(self, learner: Learner, window: Window, accumulation: Accumulation) -> Iterator[Forwarded]:
        """Forward and backward, for each piece of each batch."""
        wrapper, rank = self.task.wrapper, self.env.ranks.rank
        for index, whole, is_last in window:
            draws = self.splitter.cut(whole, accumulation.pieces)
            for piece, draw in enumerate(draws):
                self._enter("forward")
                place = Pass(index, piece, rank, learner.turn)
                shared = {} if learner.turn is None else self._shared[index, piece]
                with wrapper.accumulating(is_last and piece == len(draws) - 1):
                    batch, context, result = self.forward(draw, place, shared, wrapper)
                    self._enter("backward")
                    learner.backward(accumulation.weigh(result.loss, result.count, draw.padding))
                self._enter("other")
                if not draw.padding:
                    yield batch, context, detached(result)
                del batch, result  # the next piece needs the room

    def _count_in(self, passes: Iterable[Forwarded], accumulation: Accumulation, again: bool) -> None:
        for batch, context, result in passes:
            if self.hooks.sees_batches and not again:
                self._undo = None
                self.hooks.after_batch(batch, result, context)
            if result.output is None and context.turn is None:
                self.metrics.do_without_output(self.env.warn)
            accumulation.add(result)
            del batch, result

    def forward(
        self, draw: Draw, place: Pass, shared: dict[str, Any], call: Callable[[Any, Context], dict[str, Any]]
    ) -> Forwarded:
        """A batch, with the random draws that it has at that place in the step."""
        batch = self.env.hardware.place_batch(draw.batch)
        context = self.task.context("train", self.progress.epoch_batches + place.index)
        context.turn, context.shared = place.turn, shared
        self.env.seeder.reseed("forward", context.step, *place.seed)
        return batch, context, self.task.forward.read(call(batch, context), draw, context)

    def due(self) -> list[Learner]:
        """Those that have a turn in the step under way, or else in the next."""
        return [learner for learner in self.learners if (self.progress.step + 1) % learner.every == 0]

    def _take_turns(self, window: Window) -> Outcome:
        due, metrics = self.due(), self.metrics.training
        outcomes: dict[str, Outcome] = {}
        gradients: dict[Tensor, Tensor] = {}  # set aside, so that no turn's callbacks see another's
        window.place(self.env.hardware.place_batch)
        for learner in self.learners:
            learner.zero_grad()
        try:
            for learner in due:
                self.progress.turn = turn = str(learner.turn)
                outcomes[turn] = outcome = self._train(learner, window, metrics, is_first=not outcomes)
                gradients |= learner.take_gradients()
                metrics = [] if outcome.totals.tallies else metrics  # they score the first with an output
                if outcome.skipped:
                    if not self._buffers[learner].is_finite():  # an earlier turn ran the part at fault
                        self._buffers[due[0]].restore()
                    break
        finally:
            self.progress.turn = None
            self._shared.clear()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        if metrics and len(outcomes) == len(self.learners):
            self.metrics.do_without_output(self.env.warn)
        return Outcome.of_turns(outcomes, self.learners[0].rate.in_use)

    def _repeat(self, learner: Learner, window: Window) -> float:
        """For an optimizer that runs the step's batches again, as LBFGS does."""
        accumulation = self._forward_and_backward(learner, window, (), again=True)
        totals, _, correction = accumulation.read(total_norm([], self.env.hardware.device))
        self._enter("update")
        learner.scale_gradients(correction)
        return totals.loss

    def _take_back(self, window: Window) -> bool:
        """Returns the job to where it was before the step, if the step has not come too far for that."""
        buffers, self._undo = self._undo, None
        began_epoch = self.hooks.begins_epochs and not self.progress.epoch_steps
        if buffers is None or began_epoch or not window.put_back():
            return False
        with contextlib.suppress(RuntimeError):  # a device that has failed must not hide the cause
            buffers.restore()
            self.progress.end_step(0)
            return True
        return False
