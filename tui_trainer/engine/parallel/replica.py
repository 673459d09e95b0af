"""The model under DistributedDataParallel."""

import gc
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tui_trainer.errors import Refusal

_NAMED = 5


class Replica:
    def __init__(self, module: nn.Module, *, find_unused: bool) -> None:
        self._module, self._find_unused = module, find_unused
        self._ddp: DistributedDataParallel | None = None
        self.synchronised = _Synchronised(self)
        self._wrapped()

    def __call__(self, *arguments: Any) -> Any:
        return self._wrapped()(*arguments)

    def unsynchronised(self) -> AbstractContextManager[Any]:
        return self._wrapped().no_sync()

    def was_bypassed(self) -> None:
        """On all ranks. DDP would take the parameters of a backward pass outside it as used in the next."""
        if self._find_unused:
            self.release()

    def release(self) -> None:
        """The wrapper holds as much memory as the gradients do."""
        if self._ddp is not None:
            self._ddp = None
            gc.collect()

    def check_reduced(self) -> None:
        """DDP itself would complain only at the next step, after an update that differs between ranks."""
        try:
            self._wrapped()._check_reducer_finalized()
        except RuntimeError:
            unused = [
                name.split(".", 2)[-1]
                for name, parameter in self._module.named_parameters()
                if parameter.requires_grad and parameter.grad is None
            ]
            names = ", ".join(unused[:_NAMED]) + ", ..." * (len(unused) > _NAMED) or "some parameters"
            raise Refusal(
                f"{names} got no gradient in this step; "
                "with several ranks, that needs distributed.find_unused_parameters=true"
            ) from None

    def _wrapped(self) -> DistributedDataParallel:
        if self._ddp is None:
            self._ddp = DistributedDataParallel(
                _Shell(self._module), find_unused_parameters=self._find_unused
            )
            if not self._find_unused:
                # DDP lays out its buckets anew after its first pass, and the layout decides the order of
                # the sums. A pass that means nothing keeps a resumed run's first step bit-identical.
                self._ddp(None, None).backward()
                self._module.zero_grad()
        return self._ddp


class _Synchronised:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._replica.check_reduced()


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
