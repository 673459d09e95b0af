"""BatchNorm over the batches of all ranks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def synchronised(model: nn.Module, device: torch.device) -> nn.Module:
    if device.type != "cpu":
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return converted
    for layer in model.modules():  # torch's own runs on GPUs only
        if isinstance(layer, _BatchNorm) and type(layer).forward is _BatchNorm.forward:
            layer.forward = functools.partial(_pooled_forward, layer)  # type: ignore[method-assign]
    return model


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


def _pooled_forward(layer: Any, inputs: Tensor) -> Tensor:
    if not layer.training or not dist.is_initialized():
        return _BatchNorm.forward(layer, inputs)
    layer._check_input_dim(inputs)
    others, shape = [0, *range(2, inputs.ndim)], (1, -1) + (1,) * (inputs.ndim - 2)
    wide = inputs.double()  # so that the variance can follow from the sum of squares
    own_count = wide.new_full((wide.shape[1],), wide.numel() // wide.shape[1])
    count, total, squares = _SumOverRanks.apply(  # type: ignore[no-untyped-call]
        torch.stack([own_count, wide.sum(others), wide.square().sum(others)])
    )
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            weight = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), weight)
    output: Tensor = (wide - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)
    output = output if layer.weight is None else output * layer.weight.view(shape)
    output = output if layer.bias is None else output + layer.bias.view(shape)
    return output.to(inputs.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return _summed(tensor)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _summed(gradient)


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
