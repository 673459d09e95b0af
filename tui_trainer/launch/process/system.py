"""Readings of the training host and of each rank, for the dashboard."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import pynvml
from msgspec.structs import replace

from tui_trainer.run import linux
from tui_trainer.run.events import GpuReading, RankReading, System
from tui_trainer.run.folder import RunFolder

if TYPE_CHECKING:
    from tui_trainer.engine.parallel.distributed import DistributedRanks

T = TypeVar("T")

_SECONDS_BETWEEN = 2.0
_READINGS_A_SECOND = 4  # over all ranks, so that a large job does not swell the journal


def watch_system(
    folder: RunFolder,
    emit: Callable[[System], None],
    over: threading.Event,
    pid: Callable[[], int | None] = os.getpid,
) -> None:
    """Returns when `over` is set. `pid` gives the process that trains."""
    has_nvml = _maybe(lambda: pynvml.nvmlInit() or True)
    _maybe(_read_cpus)  # each reading covers the time since the one before
    wait, peak, earlier = 0.5, 0, linux.own_peak()
    while not over.wait(wait):
        reading = read_system(folder.last_seen, has_nvml=bool(has_nvml), pid=pid())
        # The system's mark also shows a peak between two readings, but an old one is not this launch's.
        marked = linux.own_peak() if pid() == os.getpid() else 0
        peak = max(peak, reading.process_memory or 0, marked if marked > earlier else 0)
        emit(replace(reading, process_peak=peak or None))
        wait = _SECONDS_BETWEEN
    if has_nvml:
        _maybe(pynvml.nvmlShutdown)


def read_system(folder: Path, *, has_nvml: bool, pid: int | None = None) -> System:
    cpus, disk = _maybe(_read_cpus), _maybe(lambda: psutil.disk_usage(str(folder)))
    used, total = _maybe(_read_memory) or (None, None)
    count = (_maybe(pynvml.nvmlDeviceGetCount) or 0) if has_nvml else 0
    gpus = [_maybe(partial(_read_gpu, index)) for index in range(count)]
    return System(
        cpu_percent=round(sum(cpus) / len(cpus), 1) if cpus else None,
        cpu_count=len(cpus) if cpus else None,
        memory_used=used,
        memory_total=total,
        process_memory=_maybe(lambda: psutil.Process(pid).memory_info().rss),
        disk_free=None if disk is None else disk.free,
        disk_total=None if disk is None else disk.total,
        gpus=[gpu for gpu in gpus if gpu is not None],
        memory_limit=total,
    )


def _read_cpus() -> list[float]:
    """How busy each core is that we may use."""
    busy = psutil.cpu_percent(percpu=True)
    granted = linux.granted_cores(len(busy))
    return [percent for core, percent in enumerate(busy) if core in granted]


def _read_memory() -> tuple[int, int]:
    host = psutil.virtual_memory()
    return linux.granted_memory(host.total - host.available, host.total)


def _read_gpu(index: int) -> GpuReading:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory: Any = _maybe(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))
    processes = _maybe(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) or []
    peak = _torch_peak(handle)
    return GpuReading(
        index=index,
        name=_maybe(lambda: pynvml.nvmlDeviceGetName(handle)) or f"GPU {index}",
        in_use=any(_is_ours(process.pid) for process in processes) or peak is not None,
        percent=_maybe(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        memory_used=None if memory is None else memory.used,
        memory_total=None if memory is None else memory.total,
        celsius=_maybe(lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)),
        watts=_maybe(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
        watts_limit=_maybe(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000),
        memory_peak=peak,
    )


def _is_ours(pid: int) -> bool:
    """This process, or one that descends from it."""
    parents = _maybe(lambda: psutil.Process(pid).parents()) or []
    return os.getpid() in (pid, *(parent.pid for parent in parents))


def _torch_peak(handle: Any) -> int | None:
    """None if torch does not use it. In a container only that tells, as NVML lists the host's process ids."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    uuid = _maybe(lambda: pynvml.nvmlDeviceGetUUID(handle))
    used = (index for index in range(cuda.device_count()) if cuda.memory_reserved(index))
    same = (index for index in used if uuid == f"GPU-{cuda.get_device_properties(index).uuid}")
    return next(map(cuda.max_memory_allocated, same), None)


def _maybe(read: Callable[[], T]) -> T | None:
    with contextlib.suppress(OSError, psutil.Error, pynvml.NVMLError):
        return read()
    return None


def watch_rank(ranks: "DistributedRanks", deliver: Callable[[RankReading], None]) -> Callable[[], None]:
    """This rank's speed and memory, on a thread of its own. Returns the function that ends it."""
    over = threading.Event()

    def work() -> None:
        host, process = socket.gethostname(), psutil.Process()
        samples, then = 0, time.monotonic()
        while not over.wait(max(_SECONDS_BETWEEN, ranks.size / _READINGS_A_SECOND)):
            total, now = ranks.samples, time.monotonic()
            speed = (total - samples) / (now - then) if total else None
            deliver(RankReading(ranks.rank, host, speed, process.memory_info().rss, ranks.gpu_memory()))
            samples, then = total, now

    threading.Thread(target=work, name="readings", daemon=True).start()
    return over.set
