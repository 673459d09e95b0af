"""The model on several ranks: under DistributedDataParallel, and with BatchNorm over all their batches."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from tui_trainer.engine.parallel.ranks import Wrapper
from tui_trainer.errors import Refusal
from tui_trainer.run import text

_NAMED = 5


class Replica(Wrapper):
    def __init__(self, module: nn.Module, *, find_unused: bool) -> None:
        super().__init__(module)
        self._find_unused = find_unused
        self._ddp: DistributedDataParallel | None = None

    def __call__(self, batch: Any, context: Any) -> Any:
        return self._wrapped()(batch, context)

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        ddp = self._wrapped()
        with contextlib.nullcontext() if is_last else ddp.no_sync():
            yield
        if is_last:
            self._check_reduced()

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        if self._find_unused:  # DDP would take the parameters of a pass outside it as used in the next
            self._release()
        with local_statistics(self.module), _NoCollectives():  # type: ignore[no-untyped-call]
            yield

    def reset(self) -> None:
        self._release()
        self._wrapped()

    def _release(self) -> None:
        """The wrapper holds as much memory as the gradients do."""
        if self._ddp is not None:
            self._ddp = None
            gc.collect()

    def _check_reduced(self) -> None:
        """DDP itself would complain only at the next step, after an update that differs between ranks."""
        try:
            self._wrapped()._check_reducer_finalized()
        except RuntimeError:
            unused = [
                name.split(".", 2)[-1]
                for name, parameter in self.module.named_parameters()
                if parameter.requires_grad and parameter.grad is None
            ]
            names = text.some_of(unused, _NAMED) or "some parameters"
            raise Refusal(
                f"{names} got no gradient in this step; "
                "with several ranks, that needs distributed.find_unused_parameters=true"
            ) from None

    def _wrapped(self) -> DistributedDataParallel:
        if self._ddp is None:
            self._ddp = DistributedDataParallel(_Shell(self.module), find_unused_parameters=self._find_unused)
            if not self._find_unused:
                # DDP lays out its buckets anew after its first pass, and the layout decides the order of
                # the sums. A pass that means nothing keeps a resumed run's first step bit-identical.
                self._ddp(None, None).backward()
                self.module.zero_grad()
        return self._ddp


class _NoCollectives(TorchDispatchMode):
    """The other ranks would not answer one, or take it for another."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("the step talks to the other ranks")
        return func(*args, **(kwargs or {}))


class _Shell(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Any, context: Any) -> Any:
        return self._touch_all() if context is None else self.module.forward(batch, context)

    def _touch_all(self) -> Tensor:
        """Its gradients arrive last parameter first, as a model's mostly do."""
        sparse = {
            id(part.weight)
            for part in self.module.modules()
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse
        }
        terms = []
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                first_row = torch.zeros(1, dtype=torch.int64, device=parameter.device)
                is_sparse = id(parameter) in sparse
                used = nn.functional.embedding(first_row, parameter, sparse=True) if is_sparse else parameter
                terms.append(used.sum().real.float())
        return torch.stack(terms).sum() * 0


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
    sums = torch.stack([own_count, wide.sum(others), wide.square().sum(others)])
    count, total, squares = _SumOverRanks.apply(sums)  # type: ignore[no-untyped-call]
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
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)
