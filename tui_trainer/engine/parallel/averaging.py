"""The model on several ranks without DDP: gradients are averaged after a learner's last backward pass.

DDP averages during that pass. It cannot take turns, or go on after one rank has run out of memory in it.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tui_trainer.engine.parallel.ranks import Wrapper
from tui_trainer.engine.parallel.replica import on_its_own


class Averaging(Wrapper):
    def __init__(self, module: nn.Module, gather: Callable[[Any], list[Any]]) -> None:
        super().__init__(module)
        self._gather = gather

    def bypassed(self) -> contextlib.AbstractContextManager[Any]:
        return on_its_own(self.module)

    def reset(self) -> None:
        broadcast(self.module.parameters())

    def share_buffers(self) -> None:
        broadcast(self.module.buffers())

    def average(self, parameters: Sequence[Tensor]) -> None:
        """A parameter that no rank has used keeps no gradient, as on one rank."""
        forms = self._gather([None if one.grad is None else one.grad.is_sparse for one in parameters])
        gradients = []
        for parameter, *on_ranks in zip(parameters, *forms, strict=True):
            if parameter.grad is None and set(on_ranks) != {None}:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if any(on_ranks) else zeros
            if parameter.grad is not None:
                gradients.append(parameter.grad.div_(len(forms)))
        for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
            work.wait()


def has_values(tensor: Tensor) -> bool:
    is_made = not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    return is_made and tensor.layout is torch.strided and tensor.numel() > 0


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def broadcast(tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
    """From the leader. An expanded constant is the same on all ranks, and cannot be written to."""
    writable = (one.detach() for one in tensors if has_values(one) and not _is_expanded(one))
    pairs = [(one, one.contiguous()) for one in writable]
    as_bytes = (copy.as_strided([copy.numel()], [1]).view(torch.uint8) for _, copy in pairs)
    for work in [dist.broadcast(one, 0, group, async_op=True) for one in as_bytes]:
        work.wait()
    for tensor, copy in pairs:
        if not tensor.is_contiguous():
            tensor.copy_(copy)
