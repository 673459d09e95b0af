"""What a job's tensors take in this one process, and how much there is to take."""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from tui_trainer.engine.build import Job
from tui_trainer.engine.data.feed import Window
from tui_trainer.nested import named_tensors
from tui_trainer.run import linux

_WINDOWS_TRIED = 3


@dataclass
class Footprint:
    """In bytes. None is what only a step would show."""

    weights: int  # with the buffers
    frozen: int  # of the weights
    gradients: int
    optimizer: int | None
    callbacks: int
    activations: int | None = None
    step: int | None = None  # the most that a step adds at once: gradients, activations and the update's own

    @property
    def state(self) -> int:
        """What sharding spreads."""
        return self.weights + self.gradients + (self.optimizer or 0)

    @property
    def peak(self) -> int:
        return self.weights + (self.optimizer or 0) + self.callbacks + max(self.step or 0, self.gradients)


def size_of(tensors: Iterable[Tensor]) -> int:
    """A tensor that several layers or optimizers share counts once."""
    return sum(map(_bytes, set(tensors)))


def _bytes(tensor: Tensor) -> int:
    if tensor.is_sparse:
        tensor = tensor.detach().coalesce()
        return _bytes(tensor.indices()) + _bytes(tensor.values())
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()


def count(job: Job) -> Footprint:
    """What the job holds between two steps."""
    optimizers = [learner.optimizer for learner in job.step.learners]
    learned = {one for each in optimizers for group in each.param_groups for one in group["params"]}
    parameters = learned | set(job.task.forward.parameters())
    trained = [one for one in learned if one.requires_grad]
    states = [tensor for each in optimizers for _, tensor in named_tensors(each.state_dict())]
    return Footprint(
        weights=size_of([*parameters, *job.task.forward.buffers()]),
        frozen=size_of(one for one in job.task.model.parameters() if not one.requires_grad),
        gradients=size_of(one if one.grad is None else one.grad for one in trained),
        optimizer=size_of(states) if states or job.progress.step else None,
        callbacks=_held_by_callbacks(job),
    )


def _held_by_callbacks(job: Job) -> int:
    """By what they save, so that a copy of the model counts and a reference to it does not."""
    states = [one.state_dict() for one in job.hooks.callbacks.values() if hasattr(one, "state_dict")]
    return size_of(tensor for _, tensor in named_tensors(states))


def measure(job: Job) -> Footprint:
    """Takes a step, on the largest of a few batches: one may be an epoch's short last."""
    window = max((drawn_window(job) for _ in range(_WINDOWS_TRIED)), key=_batch_bytes)
    for learner in job.step.learners:
        learner.zero_grad()
    events = _profiled(lambda: job.step(lambda: window))
    footprint = count(job)
    if blocks := _blocks(events, job.env.hardware.is_cpu):
        backward = (one["ts"] + one["dur"] for one in events if one["name"].startswith("autograd::engine"))
        last = max(backward, default=float("inf"))
        passing = [block for block in blocks if block.taken <= last and block.freed is not None]
        footprint.activations, footprint.step = _peak(passing), _peak(blocks)
    return footprint


def drawn_window(job: Job) -> Window:
    window = Window(job.data.train, job.settings.train.accumulate, cycle=True)
    for _ in window:  # it keeps the batches that it has drawn
        pass
    return window


def _batch_bytes(window: Window) -> int:
    return max(size_of(tensor for _, tensor in named_tensors(draw.batch)) for draw in window.draws)


def _profiled(work: Callable[[], object]) -> list[dict[str, Any]]:
    """The profiler hears from each device's allocator, and so also of compiled code and of workspaces."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces itself on stderr
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    with tempfile.TemporaryDirectory(prefix="tui-trainer-") as folder:
        run.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events: list[dict[str, Any]] = json.loads(trace.read_text(errors="replace"), strict=False)[
            "traceEvents"
        ]
    return events


@dataclass
class _Block:
    size: int
    taken: float
    freed: float | None = None


def _blocks(events: list[dict[str, Any]], on_cpu: bool) -> list[_Block]:
    blocks, live = [], {}
    for event in sorted((one for one in events if one["name"] == "[memory]"), key=lambda one: one["ts"]):
        details = event["args"]
        if (details["Device Type"] == 0) != on_cpu:
            continue
        if details["Bytes"] > 0:
            blocks.append(_Block(details["Bytes"], event["ts"]))
            live[details["Addr"]] = blocks[-1]
        elif details["Addr"] in live:
            live.pop(details["Addr"]).freed = event["ts"]
    return blocks


def _peak(blocks: list[_Block]) -> int:
    changes = [(block.taken, block.size) for block in blocks]
    changes += [(block.freed, -block.size) for block in blocks if block.freed is not None]
    return max(itertools.accumulate(size for _, size in sorted(changes)), default=0)


@dataclass
class Room:
    """Of the host, or of one GPU."""

    limit: int  # what other programs leave
    used: int  # by this process, now


def host_room() -> Room:
    host, own = psutil.virtual_memory(), psutil.Process().memory_info().rss
    used, total = linux.granted_memory(host.total - host.available, host.total)
    return Room(total - max(used - own, 0), own)


def device_room(device: torch.device) -> Room | None:
    """None for a kind of device that does not tell."""
    module = torch.get_device_module(device)
    with contextlib.suppress(AttributeError, RuntimeError):
        if device.type == "mps":
            return Room(module.recommended_max_memory(), module.current_allocated_memory())
        free, _ = module.mem_get_info(device)
        return Room(free + module.memory_reserved(device), module.memory_allocated(device))
    return None
