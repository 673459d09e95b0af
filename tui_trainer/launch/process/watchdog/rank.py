"""A rank and its loader workers, as their watchdog sees them from outside."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
import psutil

from tui_trainer.launch.process.watchdog.judge import work_of
from tui_trainer.launch.process.watchdog.messages import Orders, Pulse
from tui_trainer.run import linux, stacks
from tui_trainer.run.events import Stack
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.traces import DUMP_SIGNAL
from tui_trainer.run.tracking import tracked
from tui_trainer.run.vitals import Answer, Vitals, Work, name_of

_SILENT_SECONDS = 3.0  # without a pulse, after which native code is taken to have the GIL
_DUMP_SECONDS = 2.0
_ROUND_SECONDS = 0.05
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Rank:
    def __init__(self, orders: Orders, pulses: Iterator[bytes]) -> None:
        self.pulse = msgspec.json.decode(next(pulses), type=Pulse)
        self.gone = threading.Event()
        self._orders, self.vitals = orders, Vitals(_folder_of(self.pulse), orders.launch)
        self._heard, self._answering = time.monotonic(), threading.Lock()
        threading.Thread(target=self._listen, args=(pulses,), daemon=True).start()
        time.sleep(_ROUND_SECONDS)  # for the pulses that came while this process started

    def lives(self) -> bool:
        """Its forked children may keep the socket open, so that alone does not tell."""
        return os.getppid() == self._orders.pid

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._heard >= _SILENT_SECONDS

    def is_suspended(self) -> bool:
        return _state_of(self._orders.pid) in _STOPPED

    def is_excused(self) -> bool:
        """An old pulse excuses nothing: the GIL may have gone just after a save."""
        states = [_state_of(self._orders.pid), *(_state_of(pid) for _, pid, _ in self._workers())]
        return any(state in _STOPPED for state in states) or (
            self.pulse.work == "excused" and not self.is_silent
        )

    def memory(self) -> tuple[int, tuple[int, int]] | None:
        """Its own, and its host's in use and granted."""
        with contextlib.suppress(psutil.Error, OSError):
            host, own = psutil.virtual_memory(), psutil.Process(self._orders.pid).memory_info().rss
            return (own, linux.granted_memory(host.total - host.available, host.total)) if own else None
        return None

    def last_stack(self) -> Stack:
        return self._stack(None, self.pulse.frames)

    def answer(self) -> Answer:
        with self._answering:
            frames, work = self._where()
            asked = [(worker, _Dumping(pid, partial(_read, file))) for worker, pid, file in self._workers()]
            deadline = time.monotonic() + _DUMP_SECONDS
            workers = [self._stack(worker, dumping.wait(deadline).current) for worker, dumping in asked]
        return Answer(
            self.pulse.ranks,
            [self._stack(None, frames), *workers],
            "excused" if self.is_suspended() else work,
        )

    def redact(self, words: str) -> str:
        for secret in sorted(self._orders.secrets, key=len, reverse=True):
            words = words.replace(secret, self._orders.secrets[secret])
        return words

    def _where(self) -> tuple[stacks.Frames, Work]:
        """By the next pulse if one comes: `faulthandler` can crash on the frames of threads that run."""
        asked = time.monotonic()
        while self._heard <= asked and self.lives():
            if self.is_silent and time.monotonic() - asked >= _DUMP_SECONDS / 2:
                if (trace := self._orders.trace) is not None and not self.is_suspended():
                    dumping = _Dumping(self._orders.pid, lambda: os.pread(trace, os.fstat(trace).st_size, 0))
                    threads = dumping.wait(time.monotonic() + _DUMP_SECONDS).threads
                    if frames := threads.get(self._orders.engine):
                        return frames, work_of(frames, threads.values())
                return self.pulse.frames, "other"
            time.sleep(_ROUND_SECONDS)
        return self.pulse.frames, self.pulse.work

    def _stack(self, worker: int | None, frames: stacks.Frames) -> Stack:
        stack = stacks.stack_of(name_of(self.pulse.ranks, self._orders.rank, worker), frames)
        return Stack(stack.who, stack.line and self.redact(stack.line), list(map(self.redact, stack.frames)))

    def _workers(self) -> Iterator[tuple[int, int, Path]]:
        """Each one's number, process and file. It clears away the files of those that ended in peace."""
        for file in self.vitals.files(f"trace-{self._orders.rank}-*"):
            with contextlib.suppress(OSError, ValueError):
                worker, pid = map(int, file.name.split("-")[-2:])
                if _state_of(pid) is not None:
                    yield worker, pid, file
                elif stacks.Dump.parse(file.read_bytes()).signal is None:
                    file.unlink()

    def _listen(self, pulses: Iterator[bytes]) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            for line in pulses:
                if (pulse := msgspec.json.decode(line, type=Pulse)).folder != self.pulse.folder:
                    self.vitals.folder = _folder_of(pulse)
                self.pulse, self._heard = pulse, time.monotonic()
        while self.lives():  # it is on its way out
            time.sleep(_ROUND_SECONDS / 5)
        self.gone.set()


class _Dumping:
    """Asks a process's `faulthandler` for its stack."""

    def __init__(self, pid: int, read: Callable[[], bytes]) -> None:
        self._read, self._start = read, len(read())
        with contextlib.suppress(OSError):
            os.kill(pid, DUMP_SIGNAL)

    def wait(self, deadline: float) -> stacks.Dump:
        """It is whole once it has stopped growing."""
        before, data = b"", self._read()[self._start :]
        while not (data and data == before) and (data or time.monotonic() < deadline):
            time.sleep(2 * _ROUND_SECONDS)
            before, data = data, self._read()[self._start :]
        return stacks.Dump.parse(data)


def _folder_of(pulse: Pulse) -> RunFolder:
    return tracked(RunFolder(Path(os.fsdecode(pulse.folder))))


def _read(file: Path) -> bytes:
    with contextlib.suppress(OSError):
        return file.read_bytes()
    return b""


def _state_of(pid: int) -> str | None:
    """None for one that has ended."""
    with contextlib.suppress(psutil.Error):
        return None if (state := psutil.Process(pid).status()) == psutil.STATUS_ZOMBIE else state
    return None
