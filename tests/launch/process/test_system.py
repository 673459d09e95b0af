"""The host's readings, with stand-ins for NVML, for CUDA and for control groups."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from tui_trainer.launch.process import system
from tui_trainer.run import linux
from tui_trainer.run.events import GpuReading

GIGABYTE = 10**9


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def two_gpus(monkeypatch):
    """The second is ours, and has no power meter."""
    calls = {
        "Count": lambda: 2,
        "HandleByIndex": lambda index: index,
        "Name": lambda gpu: f"Test {gpu}",
        "UUID": lambda gpu: f"GPU-id{gpu}",
        "MemoryInfo": lambda gpu: SimpleNamespace(used=gpu * GIGABYTE, total=8 * GIGABYTE),
        "ComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=os.getpid())] * gpu,
        "UtilizationRates": lambda gpu: SimpleNamespace(gpu=90 * gpu),
        "Temperature": lambda gpu, sensor: 40 + gpu,
        "PowerUsage": lambda gpu: unsupported() if gpu else 61_500,
        "EnforcedPowerLimit": lambda gpu: 300_000,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", call)


def test_gpus_are_read_and_a_missing_reading_is_none(tmp_path, two_gpus):
    assert system.read_system(tmp_path, has_nvml=True).gpus == [
        GpuReading(0, "Test 0", False, 0, 0, 8 * GIGABYTE, 40, 61.5, 300),
        GpuReading(1, "Test 1", True, 90, GIGABYTE, 8 * GIGABYTE, 41, None, 300),
    ]


def test_in_a_container_our_gpu_is_known_by_its_id(tmp_path, two_gpus, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", unsupported)
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        memory_reserved=lambda index: GIGABYTE * (index == 0),
        max_memory_allocated=lambda index: 700 + index,
        get_device_properties=lambda index: SimpleNamespace(uuid=f"id{1 - index}"),  # CUDA has its own order
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    gpus = system.read_system(tmp_path, has_nvml=True).gpus
    assert [(gpu.in_use, gpu.memory_peak) for gpu in gpus] == [(False, None), (True, 700)]


def test_the_host_is_read_without_nvml_and_after_the_folder_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "_OWN_GROUP", tmp_path / "none")
    reading = system.read_system(tmp_path, has_nvml=False)
    assert (reading.gpus, reading.disk_total) == ([], shutil.disk_usage(tmp_path).total)
    assert reading.memory_total == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert system.read_system(tmp_path / "gone", has_nvml=False).disk_free is None


def test_only_what_a_scheduler_granted_counts(tmp_path, monkeypatch):
    files = {
        "own": "0::/job/task\n",
        "job/task/memory.max": "max\n",
        "job/memory.max": "1000\n",
        "job/memory.current": "700\n",
        "job/memory.stat": "anon 400\ninactive_file 250\n",
    }
    (tmp_path / "job/task").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(linux, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(linux, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 3}, raising=False)
    monkeypatch.setattr("psutil.cpu_percent", lambda percpu: [0.0, 100.0, 0.0, 50.0])
    reading = system.read_system(tmp_path, has_nvml=False)
    assert (reading.cpu_percent, reading.cpu_count) == (75, 2)
    assert (reading.memory_used, reading.memory_total, reading.memory_limit) == (450, 1000, 1000)


_PEAKING = """
import pathlib, types
from tui_trainer.launch.process.system import watch_system

def hold(size):
    len(b"x" * size)

class Over:
    sizes = [0, 260 * 10**6, 0]

    def wait(self, seconds):
        return not self.sizes or hold(self.sizes.pop(0))

hold(200 * 10**6)
folder = types.SimpleNamespace(last_seen=pathlib.Path())
watch_system(folder, lambda reading: print(reading.process_peak - reading.process_memory), Over())
"""


def test_a_peak_between_two_readings_counts_and_one_before_the_launch_does_not():
    # Through a shell that stays, since a program inherits the mark of the process that it replaces.
    command = ["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, _PEAKING]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert list(map(int, printed.split())) == pytest.approx([0, 260e6, 260e6], abs=10e6)
