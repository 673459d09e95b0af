"""One rank of several. Gradients go by NCCL or gloo, and all else by gloo, which never waits for a GPU."""

import contextlib
import os
import pickle
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from tui_trainer.config import Config
from tui_trainer.engine.compute.allocator import giving_memory_back
from tui_trainer.engine.compute.devices import choose_device
from tui_trainer.engine.parallel.averaging import Averaging, broadcast, has_values
from tui_trainer.engine.parallel.batchnorm import synchronise
from tui_trainer.engine.parallel.ranks import Ranks, Wrapper
from tui_trainer.engine.parallel.replica import Replica
from tui_trainer.engine.parallel.shardable import check_settings
from tui_trainer.errors import Refusal
from tui_trainer.run.placement import Placement

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_SMALLEST_SLOT_BYTES, _LARGEST_SLOT_BYTES = 1 << 12, 1 << 18
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class DistributedRanks(Ranks):
    _store: Store
    _control: dist.ProcessGroup  # the gloo group
    _local_rank: int
    _device: torch.device
    _config: Config
    _check: Callable[[], None]  # raises once a rank has gone
    _second: dist.ProcessGroup | None = None  # another gloo group, where the model is sharded

    def __post_init__(self) -> None:
        self.rank, self.size, self.local_rank = self._control.rank(), self._control.size(), self._local_rank
        self._slot = _SMALLEST_SLOT_BYTES  # it follows lengths that all ranks see alike
        self._rounds, self.shards = 0, self._second is not None

    def gather(self, value: T) -> list[T]:
        """One collective, where `all_gather_object` takes two. A value that overflows its slot takes two."""
        body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(body)) + body
        slots = self._gather_bytes(data, self._slot)
        longest = _LENGTH.size + max(_LENGTH.unpack_from(slot)[0] for slot in slots)
        if longest > self._slot:
            slots = self._gather_bytes(data, longest)
        # It shrinks again, so that one large value, such as a bad batch, does not slow all later steps.
        if longest <= _LARGEST_SLOT_BYTES:
            self._slot = max(_SMALLEST_SLOT_BYTES, longest * 5 // 4, self._slot * 99 // 100)
        bodies = (slot[_LENGTH.size :] for slot in slots)
        return [value if rank == self.rank else pickle.loads(body) for rank, body in enumerate(bodies)]

    def _gather_bytes(self, data: bytes, size: int) -> list[memoryview]:
        own = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
        slots = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(slots, own, group=self._control)
        return [slot.numpy().data for slot in slots]

    def share(self, produce: Callable[[], T]) -> T:
        try:
            outcome: list[Any] = [produce() if self.leads else None]
        except Refusal as refusal:
            outcome = [refusal]
        dist.broadcast_object_list(outcome, 0, group=self._control, device=torch.device("cpu"))
        if isinstance(outcome[0], Refusal):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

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

    def second_line(self) -> Ranks:
        assert self._second is not None
        return replace(self, _control=self._second)

    def prepare(self, model: nn.Module) -> None:
        self._copy(model.parameters())  # a live model was not built from the seed
        self.copy_buffers(model)
        if self._config.settings.distributed.sync_batchnorm:
            synchronise(model)

    def wrap(self, module: nn.Module) -> Wrapper:
        if self.shards:
            from tui_trainer.engine.parallel.sharded import Sharded  # FSDP2 takes a while to import

            return Sharded(module, self._config, self, self._device)
        return Replica(module, find_unused=self._config.settings.distributed.find_unused_parameters)

    def averaging(self, module: nn.Module) -> Averaging:
        return Averaging(module, self.gather)

    def copy_buffers(self, module: nn.Module) -> None:
        self._copy(module.buffers())

    @torch.no_grad()
    def _copy(self, tensors: Iterable[Tensor]) -> None:
        """Writes only what differs: a tensor may be an expanded constant, or mapped from a file."""
        for tensor in filter(has_values, tensors):
            copy = tensor.clone(memory_format=torch.contiguous_format)
            broadcast([copy], self._control if copy.is_cpu else None)
            if not torch.equal(copy, tensor):
                tensor.copy_(copy)

    def gpu_memory(self) -> int | None:
        reserved = getattr(torch.get_device_module(self._device), "memory_reserved", None)
        return None if reserved is None else int(reserved(self._device))


def host_store(place: Placement, minutes: float, port: int = 0) -> TCPStore:
    """On a socket of ours, as torch's own would listen on every interface."""
    host, listener = place.leader_address, place.listen(port)
    port, timeout, fd = listener.getsockname()[1], timedelta(minutes=minutes), listener.detach()
    return TCPStore(host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=fd)


def find_store(host: str, port: int, minutes: float) -> TCPStore:
    return TCPStore(host, port, timeout=timedelta(minutes=minutes))


@contextlib.contextmanager
def joined(
    config: Config, place: Placement, store: Store, check: Callable[[], None]
) -> Iterator[DistributedRanks]:
    """Sets up the process groups of one launch, and takes them down again. All ranks enter it together."""
    if (settings := config.settings.distributed).shard is not None:
        check_settings(config)
    device = choose_device(config, place.local_rank)
    timeout = timedelta(minutes=settings.timeout_minutes)
    is_users = dist.is_initialized()  # a script under torchrun may have done that before it called `fit`
    if is_users and (not place.by_launcher or dist.get_world_size() != place.size):
        raise Refusal("this process is already part of another torch.distributed job")
    with contextlib.ExitStack() as undo:
        if settings.shard is not None and device.type == "cpu":
            undo.enter_context(giving_memory_back())
        if place.on_loopback:
            _use_loopback(undo)
        # Ranks that each take all cores slow each other down many times over. Launchers see to it themselves.
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        if not place.by_launcher and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // place.size))
        if not is_users:
            hook = sys.excepthook  # torch would put its own in its place
            backend = dist.Backend.default_device_backend_map[device.type]
            dist.init_process_group(
                backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout
            )
            sys.excepthook = hook
        groups: list[Any] = []
        try:
            for _ in range(1 if settings.shard is None else 2):
                groups.append(dist.new_group(backend="gloo", timeout=timeout))
            yield DistributedRanks(store, groups[0], place.local_rank, device, config, check, *groups[1:])
        except BaseException:
            abort()
            raise
        finally:
            for group in groups if is_users else [None]:
                if dist.is_initialized():
                    dist.destroy_process_group(group)


def abort() -> None:
    """From any thread. NCCL would wait for a dead rank until its time-out, where gloo notices."""
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):
        if dist.is_initialized() and dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()


def _use_loopback(undo: contextlib.ExitStack) -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if variable in os.environ:
            undo.callback(os.environ.__setitem__, variable, os.environ[variable])
        else:
            undo.callback(os.environ.pop, variable, None)
        os.environ[variable] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
