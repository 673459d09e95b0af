"""Adds up a step's batches, on all ranks, so that their gradients are those of one large batch.

Each batch's loss should weigh its count / the step's count, but that is known only after the last. So it
weighs its count / a nominal count, times fp16's loss scale, and the gradients are corrected at the end.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tui_trainer.config.schema import Settings
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.evaluation.totals import Pending, Totals, combined
from tui_trainer.engine.optim.gradients import LossScale
from tui_trainer.nested import read_numbers


class Accumulation:
    def __init__(
        self, env: Environment, settings: Settings, metrics: Sequence[Any], scale: LossScale, pieces: int
    ) -> None:
        self._env, self._settings, self._metrics, self._scale = env, settings, metrics, scale
        self.pieces, self._passes = pieces, settings.train.accumulate * pieces
        self._weighs = self._passes > 1 or env.ranks.size > 1
        self._nominal: Any = None
        self._pending = Pending(metrics)
        self.add = self._pending.add

    def weigh(self, loss: Tensor, count: Any, is_padding: bool) -> Tensor:
        """What `backward` is called on."""
        if self._weighs:
            self._nominal = self._guess(count) if self._nominal is None else self._nominal
            loss = loss * (0.0 if is_padding else _share(count, self._nominal, loss))
        return loss if self._scale.value == 1 else loss.float() * self._scale.value

    def _guess(self, first: Any) -> Any:
        """The nominal count, from that of the first batch."""
        ranks, scale, batches = self._env.ranks, self._scale, self._settings.train.accumulate
        if ranks.size == 1:
            return (first + (first == 0)) * self._passes
        # All ranks must guess alike, and agreeing costs a collective. Only fp16 minds a poor guess.
        if scale.enabled and not scale.largest_count:
            scale.largest_count = max(ranks.gather(float(first))) * self._passes
        return max((self._settings.data.batch_size or 1) * batches, scale.largest_count)

    def read(self, norm: Tensor) -> tuple[Totals, float, float]:
        """The step's one read from the device, and its one collective besides the gradients'.

        Returns the totals, the true gradient norm, and the factor that makes the gradients true.
        """
        ranks, scale, nominal = self._env.ranks, self._scale, self._nominal
        own = [norm, nominal] if isinstance(nominal, Tensor) else [norm]
        numbers = iter(read_numbers(self._pending.tensors + own))
        totals, grad_norm, nominal = self._pending.totals(numbers), next(numbers), next(numbers, nominal)
        if ranks.size > 1:
            ranks.samples += totals.samples
            (timer := self._env.timer).enter("ranks")
            sent = (totals, grad_norm, timer.since_ranks_met())
            parts, norms, times = zip(*self._env.inbox.exchange(sent), strict=True)
            timer.compare(times, ranks.rank)
            totals = combined(parts, self._metrics)
            grad_norm = norms[0] if math.isfinite(sum(norms)) else sum(norms)  # unlike GPUs round differently
            if scale.enabled:
                scale.largest_count = max(scale.largest_count, totals.count / ranks.size)
        if not totals.count:
            return totals, 0.0, 1.0
        correction = (nominal * ranks.size / totals.count if self._weighs else 1.0) / scale.value
        return totals, grad_norm * correction, correction


def _share(count: Any, nominal: Any, loss: Tensor) -> Any:
    """Dividing two integer tensors would round an fp64 run to fp32."""
    wide = torch.promote_types(loss.dtype, torch.float32)
    count, nominal = (part.to(wide) if isinstance(part, Tensor) else part for part in (count, nominal))
    return count / nominal
