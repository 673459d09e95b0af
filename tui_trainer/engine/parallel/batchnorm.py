"""BatchNorm over all ranks' batches.

Torch's own conversion replaces the layers, and so drops what a subclass adds, such as an activation. Here
each layer stays what it is, and only its call of `batch_norm` is exchanged.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


def synchronise(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            layer.forward = functools.partial(_pooled_forward, layer)  # type: ignore[method-assign]


@contextlib.contextmanager
def local_statistics(module: nn.Module) -> Iterator[None]:
    """Meanwhile synchronised layers are plain ones."""
    with contextlib.ExitStack() as undo:
        for layer in module.modules():
            own = vars(layer)
            if isinstance(layer, nn.SyncBatchNorm):
                own["forward"] = functools.partial(_BatchNorm.forward, layer)
                undo.callback(own.pop, "forward")
            elif getattr(own.get("forward"), "func", None) is _pooled_forward:
                undo.callback(own.__setitem__, "forward", own.pop("forward"))
        yield


def _pooled_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _Pooling() if layer.training and dist.is_initialized() else contextlib.nullcontext():
        return type(layer).forward(layer, *args, **kwargs)


class _Pooling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return _pooled(*args, kwargs["weight"], kwargs["bias"], kwargs["momentum"], kwargs["eps"])  # type: ignore[call-arg]
        return func(*args, **(kwargs or {}))


def _pooled(
    inputs: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float
) -> Any:
    if not inputs.is_cpu:  # torch's kernels are for GPUs only
        arguments = (weight, bias, running_mean, running_var, eps, momentum)
        return SyncBatchNorm.apply(inputs, *arguments, dist.group.WORLD, dist.get_world_size())
    others, shape = [0, *range(2, inputs.ndim)], (1, -1) + (1,) * (inputs.ndim - 2)
    wide = inputs.double()  # so that the variance can follow from the sum of squares
    own_count = wide.new_full((wide.shape[1],), wide.numel() // wide.shape[1])
    sums = torch.stack([own_count, wide.sum(others), wide.square().sum(others)])
    count, total, squares = _SumOverRanks.apply(sums)  # type: ignore[no-untyped-call]
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if running_mean is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    output = (wide - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
    output = output if weight is None else output * weight.view(shape)
    output = output if bias is None else output + bias.view(shape)
    return output.to(inputs.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)
