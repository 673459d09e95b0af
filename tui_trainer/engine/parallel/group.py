"""One rank of several. Gradients go by NCCL or gloo, and all else by gloo, which never waits for a GPU."""

import contextlib
import pickle
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import Store  # type: ignore[attr-defined]

from tui_trainer.config.schema import DistributedSettings
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.parallel.replica import Replica, synchronised
from tui_trainer.errors import Refusal

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_FIRST_SLOT_BYTES, _LARGEST_SLOT_BYTES = 1 << 12, 1 << 18
_SHRINK_AFTER = 500  # gathers, so that one large value, such as a bad batch, does not slow all later steps
_POLL_SECONDS = 0.02


class Group(Ranks):
    def __init__(
        self,
        store: Store,
        control: dist.ProcessGroup,
        local_rank: int,
        device: torch.device,
        settings: DistributedSettings,
        check: Callable[[], None],
    ) -> None:
        """`check` raises once a rank has gone."""
        self.rank, self.size, self.local_rank = control.rank(), control.size(), local_rank
        self._store, self._control, self._device = store, control, device
        self._settings, self._check = settings, check
        self._slot = _FIRST_SLOT_BYTES
        self._recent: list[int] = []  # lengths, which all ranks see alike
        self._rounds = 0

    def gather(self, value: T) -> list[T]:
        """One collective, where `all_gather_object` takes two. A value that overflows its slot takes two."""
        body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(body)) + body
        slots = self._gather_bytes(data, self._slot)
        longest = _LENGTH.size + max(_LENGTH.unpack_from(slot)[0] for slot in slots)
        if longest > self._slot:
            slots = self._gather_bytes(data, longest)
            if longest <= _LARGEST_SLOT_BYTES:
                self._slot = min(2 * longest, _LARGEST_SLOT_BYTES)
        self._recent.append(longest)
        if len(self._recent) == _SHRINK_AFTER:
            self._slot = min(self._slot, max(_FIRST_SLOT_BYTES, 2 * max(self._recent)))
            self._recent.clear()
        bodies = (slot[_LENGTH.size :] for slot in slots)
        return [value if rank == self.rank else pickle.loads(body) for rank, body in enumerate(bodies)]

    def _gather_bytes(self, data: bytes, size: int) -> list[memoryview]:
        own = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
        slots = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(slots, own, group=self._control)
        return [slot.numpy().data for slot in slots]

    def share(self, produce: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = produce()
            except Refusal as refusal:
                outcome[1] = refusal
        dist.broadcast_object_list(outcome, 0, group=self._control, device=torch.device("cpu"))
        result, refused = outcome
        if refused is not None:
            raise refused
        return result  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def leader_first(self) -> Iterator[None]:
        """Then each other machine's first rank, for a disk of its own. A download has no time limit."""
        firsts = sum(self.gather(self.leads or self.local_rank == 0))
        self._rounds += 1
        key = f"built/{self._rounds}"
        self._wait_for(key, 0 if self.leads else 1 if self.local_rank == 0 else firsts)
        yield
        self._store.add(key, 1)
        self._wait_for(key, self.size)

    def _wait_for(self, key: str, count: int) -> None:
        while self._store.add(key, 0) < count:
            self._check()
            time.sleep(_POLL_SECONDS)

    def prepare(self, model: nn.Module) -> nn.Module:
        self._copy(model.parameters())  # a live model was not built from the seed
        self.copy_buffers(model)
        return synchronised(model, self._device) if self._settings.sync_batchnorm else model

    def wrap(self, module: nn.Module) -> Replica:
        return Replica(module, find_unused=self._settings.find_unused_parameters)

    def copy_buffers(self, module: nn.Module) -> None:
        self._copy(module.buffers())

    @torch.no_grad()
    def _copy(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided and tensor.numel():
                copy = tensor.clone(memory_format=torch.contiguous_format)
                group = self._control if copy.device.type == "cpu" else None
                dist.broadcast(copy.view(-1).view(torch.uint8), 0, group=group)
                if not torch.equal(copy, tensor):  # an expanded constant could not be written to
                    tensor.copy_(copy)

    def gpu_memory(self) -> int | None:
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else None
