"""Readings of the training host, taken on a thread of their own."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pynvml

from tui_trainer.run.events import GpuReading, System

T = TypeVar("T")

_SECONDS_BETWEEN = 2.0


def watch_system(folder: Path, emit: Callable[[System], None], over: threading.Event) -> None:
    """Returns when `over` is set."""
    has_nvml = _maybe(lambda: pynvml.nvmlInit() or True)
    psutil.cpu_percent()  # each reading covers the time since the one before
    wait = 0.5
    while not over.wait(wait):
        emit(read_system(folder, has_nvml=bool(has_nvml)))
        wait = _SECONDS_BETWEEN
    if has_nvml:
        _maybe(pynvml.nvmlShutdown)


def read_system(folder: Path, *, has_nvml: bool) -> System:
    memory, disk = _maybe(psutil.virtual_memory), _maybe(lambda: psutil.disk_usage(str(folder)))
    count = (_maybe(pynvml.nvmlDeviceGetCount) or 0) if has_nvml else 0
    gpus = [_maybe(lambda index=index: _read_gpu(index)) for index in range(count)]  # type: ignore[misc]
    return System(
        cpu_percent=_maybe(psutil.cpu_percent),
        cpu_count=_maybe(psutil.cpu_count),
        memory_used=None if memory is None else memory.total - memory.available,
        memory_total=None if memory is None else memory.total,
        process_memory=_maybe(lambda: psutil.Process().memory_info().rss),
        disk_free=None if disk is None else disk.free,
        disk_total=None if disk is None else disk.total,
        gpus=[gpu for gpu in gpus if gpu is not None],
    )


def _read_gpu(index: int) -> GpuReading:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory: Any = _maybe(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))
    processes = _maybe(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) or []
    return GpuReading(
        index=index,
        name=_maybe(lambda: pynvml.nvmlDeviceGetName(handle)) or f"GPU {index}",
        in_use=any(_is_ours(process.pid) for process in processes),
        percent=_maybe(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        memory_used=None if memory is None else memory.used,
        memory_total=None if memory is None else memory.total,
        celsius=_maybe(lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)),
        watts=_maybe(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
        watts_limit=_maybe(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000),
    )


def _is_ours(pid: int) -> bool:
    """This process, or a rank that it started."""
    return os.getpid() in (pid, _maybe(lambda: psutil.Process(pid).ppid()))


def _maybe(read: Callable[[], T]) -> T | None:
    with contextlib.suppress(OSError, psutil.Error, pynvml.NVMLError):
        return read()
    return None
