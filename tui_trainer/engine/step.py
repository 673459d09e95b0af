"""One training step: forward, backward, one look at the numbers, and the update."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tui_trainer.engine.compute.buffers import BufferBackup
from tui_trainer.engine.data.window import Window
from tui_trainer.engine.evaluation.totals import Totals, Unread, combined
from tui_trainer.engine.forward import detached
from tui_trainer.engine.job import Job
from tui_trainer.engine.optim.fused_adam import step_directly
from tui_trainer.engine.optim.gradients import clip, gradients_of, total_norm
from tui_trainer.run.events import SkipCause


class Outcome(NamedTuple):
    totals: Totals  # over all ranks
    loss: float
    grad_norm: float  # before clipping
    skipped: SkipCause | None
    applied: bool  # False also for a step that had nothing to count


class Stepper:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.buffers = BufferBackup(job.forward)
        self._accumulate = job.settings.train.accumulate
        self._alone = job.ranks.size == 1
        self._weighs = self._accumulate > 1 or not self._alone
        self.rewrap()

    def rewrap(self) -> None:
        """After parameters were frozen or released."""
        self._call = self._job.ranks.wrap(self._job.forward)
        self._synchronised = self._job.ranks.synchronised(self._call)

    def step(self, window: Window) -> Outcome:
        job = self._job
        self.buffers.take()
        unread = Unread(job.metrics.training)
        with job.hooks.around_step():
            nominal = self._forward_and_backward(window, unread)
        gradients = gradients_of(job.optimization.parameters)
        norm = total_norm(gradients, job.hardware.device)

        totals = Totals()
        if isinstance(nominal, Tensor):
            grad_norm, nominal = unread.read_into(totals, norm, nominal)
        else:
            (grad_norm,) = unread.read_into(totals, norm)
        if not self._alone:
            totals, grad_norm = self._agree(totals, grad_norm)
        loss = totals.means["loss"][0]
        if not totals.count:
            self.buffers.restore()
            return Outcome(totals, loss, 0.0, None, False)

        correction = (nominal * job.ranks.size / totals.count if self._weighs else 1.0) / job.scale.value
        grad_norm *= correction
        if (skipped := self._judge(loss, grad_norm)) is not None:
            self.buffers.restore()
            return Outcome(totals, loss, grad_norm, skipped, False)
        if correction != 1 and gradients:
            torch._foreach_mul_(gradients, correction)
            norm = norm * correction
        self._update(window, gradients, norm, loss, correction)
        return Outcome(totals, loss, grad_norm, None, True)

    def _agree(self, totals: Totals, grad_norm: float) -> tuple[Totals, float]:
        """The step's one collective besides the gradients'. Unlike GPUs may round the norm differently."""
        job = self._job
        job.ranks.samples += totals.samples
        parts, norms = zip(*job.inbox.exchange((totals, grad_norm)), strict=True)
        return combined(parts, job.metrics.training), norms[0] if math.isfinite(sum(norms)) else sum(norms)

    def _forward_and_backward(self, window: Window, unread: Unread, *, again: bool = False) -> Any:
        """Each batch's gradient weighs count / nominal. The true total is known only after the last."""
        job = self._job
        for parameter in job.optimization.parameters:
            parameter.grad = None
        # All ranks must divide by the same number, and agreeing on one would cost a collective.
        nominal: Any = None if self._alone else (job.settings.data.batch_size or 1) * self._accumulate
        for index, draw, is_last in window:
            batch = job.hardware.place_batch(draw.batch)
            context = job.context("train", job.progress.epoch_batches + index)
            job.seeder.reseed("forward", context.step, index, job.ranks.rank)
            with self._synchronised if is_last else job.ranks.unsynchronised(self._call):
                result = job.forward.read(self._call(batch, context), draw, context)
                loss = result.loss
                if self._weighs:
                    if nominal is None:
                        nominal = (result.count + (result.count == 0)) * self._accumulate
                    loss = loss * (0.0 if draw.padding else _share(result.count, nominal, loss))
                (loss if job.scale.value == 1 else loss.float() * job.scale.value).backward()
            result = detached(result)
            if not draw.padding:
                if not again:
                    job.hooks.after_batch(batch, result, context)
                unread.add(result)
        return nominal

    def _judge(self, loss: float, grad_norm: float) -> SkipCause | None:
        job = self._job
        if not math.isfinite(loss):
            return "loss"
        if not math.isfinite(grad_norm):
            return "overflow" if job.scale.back_off() else "gradient"
        job.scale.held()
        limit = job.settings.nan.max_grad_norm
        return "norm" if limit is not None and grad_norm > limit else None

    def _update(
        self, window: Window, gradients: list[Tensor], norm: Tensor, loss: float, correction: float
    ) -> None:
        job, train = self._job, self._job.settings.train
        if job.hooks.before_update:
            job.hooks.before_update()
            gradients = gradients_of(job.optimization.parameters)
            norm = norm if train.clip_norm is None else total_norm(gradients, job.hardware.device)
        clip(gradients, norm, train.clip_norm, train.clip_value)
        if job.optimization.needs_closure:
            job.optimization.optimizer.step(self._closure(window, loss, correction))
        elif not step_directly(job.optimization.optimizer):
            job.optimization.optimizer.step()

    def _closure(self, window: Window, loss: float, correction: float) -> Any:
        """For LBFGS, which runs the step's batches again and again. Its first call is already done."""
        job, known = self._job, [loss]

        def closure() -> float:
            if known:
                return known.pop()
            totals, unread = Totals(), Unread(())
            self._forward_and_backward(window, unread, again=True)
            torch._foreach_mul_(gradients_of(job.optimization.parameters), correction)
            unread.read_into(totals)
            return combined(job.ranks.gather(totals), ()).means["loss"][0]

        return closure


def _share(count: Any, nominal: Any, loss: Tensor) -> Any:
    """Dividing two integer tensors would round an fp64 run to fp32."""
    wide = torch.promote_types(loss.dtype, torch.float32)
    count, nominal = (part.to(wide) if isinstance(part, Tensor) else part for part in (count, nominal))
    return count / nominal
