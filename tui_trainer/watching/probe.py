"""The watching of one process: what it tells the watcher, and how it follows orders."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from .channel import Channel, Message
from .patching import Patches
from .rate import Rate
from .values import Backlog, named_numbers

T = TypeVar("T")

# By the module that the script imports: which of our modules patches it, and with which function.
_PATCHES = {
    "torch": "steps.watch_torch",
    "torch.distributed.fsdp.sharded_grad_scaler": "gradients.watch_sharded_scaler",
    "lightning.pytorch.trainer.call": "lightning.watch_lightning",
    "pytorch_lightning.trainer.call": "lightning.watch_lightning",
    "transformers.trainer_callback": "hugging_face.watch_trainer",
    "torch.utils.tensorboard.writer": "loggers.watch_summary_writer",
    "tensorboardX.writer": "loggers.watch_summary_writer",
    "wandb": "loggers.watch_wandb",
}

active: Probe | None = None


class Loop(Protocol):
    """Who runs the training: the script itself, or a framework."""

    def prepare_save(self) -> None:
        """Raises if this rank cannot save. None saves until all can."""

    def save(self, stem: str, step: int) -> str | None:
        """Returns the path, or None if the framework saves next, and then calls `Probe.serve` again."""

    def stop(self) -> bool:
        """False if the script has to be interrupted."""


class Steps(Protocol):
    def begin(self) -> None: ...

    def forget_the_first(self) -> None: ...


class Probe:
    def __init__(self, address: str) -> None:
        self.patches, self._address = Patches(), address
        self.is_on = True
        self.rate = Rate()
        self.framework: Loop | None = None
        self.is_muted = False  # while a framework hands its loggers what we have from it already
        self.steps: Steps | None = None  # once torch is imported
        self._begin()

    def _begin(self) -> None:
        self.step = 0
        self.records = False  # only rank 0 does
        self.origin = time.monotonic()  # of the clock, which stands still during a meeting
        self._line: tuple[Channel, Backlog] | None = None

    def guarded(self, function: Callable[..., T]) -> Callable[..., T | None]:
        """An error of ours ends the watching, and never reaches the script."""

        def guard(*arguments: Any, **keywords: Any) -> T | None:
            try:
                return function(*arguments, **keywords) if self.is_on else None
            except Exception as error:
                self.give_up(error)
                return None

        return guard

    def give_up(self, error: Exception) -> None:
        if self.is_on:
            self.is_on = self.records = False
            with contextlib.suppress(Exception):
                self.tell("broken", f"{type(error).__name__}: {error}")
                self._connect()[0].close()

    def tell(self, *message: Any) -> None:
        channel, backlog = self._connect()
        with contextlib.suppress(Exception):  # the device may be what failed
            backlog.read()
        channel.post(list(message))
        channel.flush()

    def record(self, message: Message) -> None:
        channel, backlog = self._line or self._connect()
        if channel.is_open:
            backlog.add(message)
        else:
            self.is_on = self.records = False

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        if not self.is_muted and (self.records or place()[0] == 0):
            self.record(["log", step, dict(named_numbers(values))])

    def hand_to(self, framework: Loop) -> None:
        """Its training begins, with steps of its own optimizer."""
        self.framework = framework
        if self.steps is not None:
            self.steps.forget_the_first()

    def reach(self, loop: Loop) -> None:
        """Between two steps."""
        if self._line is not None:
            channel = self._line[0]
            channel.passed = self.step
            if channel.meeting is not None:
                self.serve(loop)

    def serve(self, loop: Loop, saved: str | Exception | None = None) -> None:
        """`saved` is the outcome of a save that the framework has made since."""
        channel, backlog = self._connect()
        began, must_interrupt = time.monotonic(), False
        if isinstance(saved, Exception):
            channel.answer(refusal=str(saved))
        elif saved is not None:
            channel.answer(saved)
        while order := channel.next_order():
            try:
                backlog.read()
                if (answer := self._follow(loop, *order)) is None:
                    break
                must_interrupt |= order[0] == "stop" and not answer
                channel.answer(answer)
            except Exception as error:
                channel.answer(refusal=getattr(error, "strerror", None) or str(error) or repr(error))
        self.origin += time.monotonic() - began
        if must_interrupt:
            _interrupt()

    def close(self) -> None:
        if self._line is not None:
            self.guarded(self._line[1].read)()
            self._line[0].close()
        self.is_on = self.records = False

    def _follow(self, loop: Loop, kind: str, *arguments: Any) -> Any:
        if kind == "save":
            return loop.save(*arguments)
        if kind == "stop":
            return loop.stop()
        if kind == "prepare_save":
            loop.prepare_save()
        elif kind == "rate":
            getattr(self.rate, arguments[0])(*arguments[1:])
            return self.rate.factors
        return self.step

    def _connect(self) -> tuple[Channel, Backlog]:
        """At the first news, so that launchers and loader workers never do."""
        if self._line is None:
            from multiprocessing.util import Finalize

            channel = Channel(self._address)
            self._line = channel, Backlog(channel.post)
            Finalize(None, self.close, exitpriority=0)  # unlike `atexit`, it also runs in a forked rank
        return self._line

    def _forget(self) -> None:
        """A forked child may be a rank, and starts afresh."""
        if self._line is not None:
            self._line[0].let_go()
        self._begin()
        if self.steps is not None:
            self.steps.begin()

    def _patch(self, target: str, module: Any) -> None:
        ours, function = target.split(".")
        getattr(importlib.import_module(f".{ours}", __package__), function)(self, module)


def start(address: str) -> Probe:
    global active
    active = probe = Probe(address)
    os.register_at_fork(after_in_child=probe._forget)
    for name, target in _PATCHES.items():
        probe.patches.on_import(name, probe.guarded(functools.partial(probe._patch, target)))
    return probe


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def _interrupt() -> None:
    """As Ctrl+C would, so a handler of the script's own gets it."""
    import signal
    import threading

    if callable(signal.getsignal(signal.SIGINT)) and threading.current_thread() is threading.main_thread():
        signal.raise_signal(signal.SIGINT)
    else:
        raise KeyboardInterrupt
