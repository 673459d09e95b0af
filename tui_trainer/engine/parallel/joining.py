"""Sets up the process groups of one launch, and takes them down again."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from tui_trainer.config import Config
from tui_trainer.engine.compute.hardware import choose_device
from tui_trainer.engine.parallel.group import Group
from tui_trainer.errors import Refusal
from tui_trainer.run.placement import Placement

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def host_store(listener: socket.socket, host: str, minutes: float) -> TCPStore:
    """On a socket of ours, as torch's own would listen on every interface."""
    port, timeout, fd = listener.getsockname()[1], timedelta(minutes=minutes), listener.detach()
    return TCPStore(host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=fd)


def find_store(host: str, port: int, minutes: float) -> TCPStore:
    return TCPStore(host, port, timeout=timedelta(minutes=minutes))


@contextlib.contextmanager
def joined(config: Config, place: Placement, store: Store, check: Callable[[], None]) -> Iterator[Group]:
    """All ranks enter it together. `check` raises once one of them has gone."""
    settings = config.settings.distributed
    device = choose_device(config, place.local_rank)
    timeout = timedelta(minutes=settings.timeout_minutes)
    is_users = dist.is_initialized()  # a script under torchrun may have done that before it called `fit`
    if is_users and (not place.by_launcher or dist.get_world_size() != place.size):
        raise Refusal("this process is already part of another torch.distributed job")
    with _on_loopback(place.on_loopback), _sharing_cores(1 if place.by_launcher else place.size):
        if not is_users:
            hook, backend = sys.excepthook, "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout
            )
            sys.excepthook = hook
        control = None
        try:
            control = dist.new_group(backend="gloo", timeout=timeout)
            yield Group(store, control, place.local_rank, device, settings, check)
        except BaseException:
            abort()
            raise
        finally:
            if dist.is_initialized() and (control is not None or not is_users):
                dist.destroy_process_group(control if is_users else None)


def abort() -> None:
    """From any thread. NCCL would wait for a dead rank until its time-out, where gloo notices."""
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):
        if dist.is_initialized() and dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()


@contextlib.contextmanager
def _on_loopback(wanted: bool) -> Iterator[None]:
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")] if wanted else []
    chosen = {variable: name for variable in _INTERFACES for name in names}
    before = {variable: os.environ.get(variable) for variable in chosen}
    os.environ.update(chosen)
    try:
        yield
    finally:
        for variable, value in before.items():
            os.environ.pop(variable, None)
            os.environ.update({} if value is None else {variable: value})


@contextlib.contextmanager
def _sharing_cores(processes: int) -> Iterator[None]:
    """Ranks that each take all cores slow each other down many times over. Launchers see to it themselves."""
    threads = torch.get_num_threads()
    if processes > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, threads // processes))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
