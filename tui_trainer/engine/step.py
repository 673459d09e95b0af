"""One training step: forward, backward, one look at the numbers, and the update."""

import contextlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tui_trainer.config.schema import Settings
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.compute.buffers import BufferBackup
from tui_trainer.engine.data.feed import Draw, Window
from tui_trainer.engine.data.sets import Data
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.totals import Pending, Totals, combined
from tui_trainer.engine.forward import BatchResult, Context, detached
from tui_trainer.engine.inbox import Inbox
from tui_trainer.engine.optim.gradients import LossScale, total_norm
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.task import Task
from tui_trainer.run.events import SkipCause


class Outcome(NamedTuple):
    window: Window
    totals: Totals  # over all ranks
    loss: float
    grad_norm: float  # before clipping
    rate: float | None  # of the first group
    skipped: SkipCause | None
    applied: bool  # False also for a step that had nothing to count


@dataclass(eq=False)
class Step:
    """Training, `find-lr` and `check` call it, and the diagnosis of a NaN calls its `forward`."""

    task: Task
    learners: list[Learner]  # each takes its turn on the step's batches; usually there is one
    data: Data
    metrics: Metrics
    hooks: Hooks
    progress: Progress
    inbox: Inbox
    environment: Environment
    settings: Settings  # for what stays the same throughout a launch
    on_freezing: Callable[[], None]  # called before the first step, and when other parameters train

    def __post_init__(self) -> None:
        self._hardware, self._ranks, self._seeder = self.environment
        self._accumulate = self.settings.train.accumulate
        self._weighs = self._accumulate > 1 or self._ranks.size > 1
        self._buffers = BufferBackup(self.task.forward)
        self._parameters = list(self.task.forward.parameters())
        self._trainable: list[bool] | None = None
        self.wrapper = self._ranks.wrap(self.task.forward)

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
        self._follow_freezing()
        self.data.refresh()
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
        learner.begin_step(self.progress.current_step)
        self._buffers.take()
        pending = Pending(self.metrics.training)
        with self.hooks.around_step():
            nominal = self._forward_and_backward(learner, window, pending)

        gradients = learner.gradients()
        norm: Any = total_norm(gradients, self._hardware.device)
        totals, grad_norm, correction = self._read(pending, norm, nominal, learner.scale)
        loss = totals.means["loss"][0]
        skipped = learner.judge(loss, grad_norm) if totals.count else None
        if skipped or not totals.count:
            self._buffers.restore()
            return Outcome(window, totals, loss, grad_norm, learner.rate.in_use, skipped, False)

        if correction != 1 and gradients:
            torch._foreach_mul_(gradients, correction)
            norm = norm * correction
        if self.hooks.before_update:
            self.hooks.before_update()
            gradients, norm = learner.gradients(), None
        rate = learner.rate.in_use
        learner.update(gradients, norm, loss, lambda: self._repeat(learner, window, nominal, correction))
        return Outcome(window, totals, loss, grad_norm, rate, None, True)

    def _forward_and_backward(
        self, learner: Learner, window: Window, pending: Pending, nominal: Any = None, *, quiet: bool = False
    ) -> Any:
        """Each batch's gradient weighs count / nominal, as the true total is known only after the last."""
        learner.zero_grad()
        for index, draw, is_last in window:
            with self.wrapper.accumulating(is_last):
                batch, context, result = self.forward(draw, index, self._ranks.rank, self.wrapper)
                loss, scale = result.loss, learner.scale
                if self._weighs:
                    nominal = self._nominal_count(result.count, scale) if nominal is None else nominal
                    loss = loss * (0.0 if draw.padding else _share(result.count, nominal, loss))
                (loss if scale.value == 1 else loss.float() * scale.value).backward()
            result = detached(result)
            if not draw.padding:
                if not quiet:
                    self.hooks.after_batch(batch, result, context)
                pending.add(result)
        return nominal

    def forward(
        self, draw: Draw, index: int, rank: int, model: Callable[[Any, Context], dict[str, Any]]
    ) -> tuple[Any, Context, BatchResult]:
        """The step's batch number `index`, with the random draws that it has on that rank."""
        batch = self._hardware.place_batch(draw.batch)
        context = self.task.context("train", self.progress.epoch_batches + index)
        self._seeder.reseed("forward", context.step, index, rank)
        return batch, context, self.task.forward.read(model(batch, context), draw, context)

    def _read(
        self, pending: Pending, norm: Any, nominal: Any, scale: LossScale
    ) -> tuple[Totals, float, float]:
        """The step's one read from the device, and its one collective besides the gradients'.

        Returns the totals, the true gradient norm, and the factor that makes the gradients true.
        """
        totals, ranks = Totals(), self._ranks
        if isinstance(nominal, Tensor):
            grad_norm, nominal = pending.read_into(totals, norm, nominal)
        else:
            (grad_norm,) = pending.read_into(totals, norm)
        if ranks.size > 1:
            ranks.samples += totals.samples
            parts, norms = zip(*self.inbox.exchange((totals, grad_norm)), strict=True)
            totals = combined(parts, self.metrics.training)
            grad_norm = norms[0] if math.isfinite(sum(norms)) else sum(norms)  # unlike GPUs round differently
            scale.note_count(totals.count / ranks.size)
        if not totals.count:
            return totals, 0.0, 1.0
        correction = (nominal * ranks.size / totals.count if self._weighs else 1.0) / scale.value
        return totals, grad_norm * correction, correction

    def _nominal_count(self, first: Any, scale: LossScale) -> Any:
        """A guess at the step's count on this rank, from its first batch's."""
        if self._ranks.size == 1:
            return (first + (first == 0)) * self._accumulate
        # All ranks must guess alike, and agreeing costs a collective. Only fp16 minds a poor guess.
        if scale.enabled and not scale.largest_count:
            scale.note_count(max(self._ranks.gather(float(first))) * self._accumulate)
        return max((self.settings.data.batch_size or 1) * self._accumulate, scale.largest_count)

    def _repeat(self, learner: Learner, window: Window, nominal: Any, correction: float) -> float:
        """For an optimizer that runs the step's batches again, as LBFGS does."""
        totals, pending = Totals(), Pending(())
        self._forward_and_backward(learner, window, pending, nominal, quiet=True)
        torch._foreach_mul_(learner.gradients(), correction)
        pending.read_into(totals)
        return combined(self._ranks.gather(totals), ()).means["loss"][0]

    def _follow_freezing(self) -> None:
        if (trainable := [parameter.requires_grad for parameter in self._parameters]) != self._trainable:
            self._trainable = trainable
            self.wrapper.reset()
            self.on_freezing()


def _share(count: Any, nominal: Any, loss: Tensor) -> Any:
    """Dividing two integer tensors would round an fp64 run to fp32."""
    wide = torch.promote_types(loss.dtype, torch.float32)
    count, nominal = (part.to(wide) if isinstance(part, Tensor) else part for part in (count, nominal))
    return count / nominal
