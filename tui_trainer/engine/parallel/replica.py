"""The model on several ranks, under DistributedDataParallel."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from tui_trainer.engine.parallel.batchnorm import local_statistics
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
        with on_its_own(self.module):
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


@contextlib.contextmanager
def on_its_own(module: nn.Module) -> Iterator[None]:
    with local_statistics(module), _NoCollectives():  # type: ignore[no-untyped-call]
        yield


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
