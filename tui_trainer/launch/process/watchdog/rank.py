"""A rank and its loader workers, as their watchdog sees them from outside."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from tui_trainer.launch.process.watchdog.judge import work_of
from tui_trainer.launch.process.watchdog.messages import Orders, Pulse
from tui_trainer.redaction import Redactor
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
        self._seen = self.pulse.frames, self._heard  # the newest stack, by a pulse or a dump, and when
        self.redact = Redactor(orders.secrets)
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

    def last_stack(self) -> tuple[Stack, float]:
        """And its age in seconds."""
        frames, when = self._seen
        return self._stack(None, frames), time.monotonic() - when

    def answer(self, *, with_workers: bool) -> Answer:
        """Workers are asked by a signal, which native code that waits may take for an error."""
        with self._answering, contextlib.ExitStack() as files:
            frames, work = self._where()
            asked = []
            for worker, pid, file in self._workers() if with_workers else ():
                with contextlib.suppress(OSError):
                    asked.append((worker, _Dumping(pid, files.enter_context(file.open("r+b")).fileno())))
            deadline = time.monotonic() + _DUMP_SECONDS
            workers = [self._stack(worker, dumping.wait(deadline).current) for worker, dumping in asked]
        return Answer(
            self.pulse.ranks,
            [self._stack(None, frames), *workers],
            "excused" if self.is_suspended() else work,
        )

    def _where(self) -> tuple[stacks.Frames, Work]:
        """By the next pulse if one comes: `faulthandler` can crash on the frames of threads that run."""
        asked = time.monotonic()
        while self._heard <= asked and self.lives():
            if self.is_silent and time.monotonic() - asked >= _DUMP_SECONDS / 2:
                if (trace := self._orders.trace) is not None and not self.is_suspended():
                    dumping = _Dumping(self._orders.pid, trace)
                    threads = dumping.wait(time.monotonic() + _DUMP_SECONDS).threads
                    if frames := threads.get(self._orders.engine):
                        self._seen = frames, time.monotonic()
                        return frames, work_of(frames, threads.values())
                return self._seen[0], "other"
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
                self._seen = pulse.frames, time.monotonic()
                self.pulse, self._heard = pulse, time.monotonic()
        while self.lives():  # it is on its way out
            time.sleep(_ROUND_SECONDS / 5)
        self.gone.set()


class _Dumping:
    """Asks a process's `faulthandler` for its stack."""

    def __init__(self, pid: int, trace: int) -> None:
        self._trace = trace
        with contextlib.suppress(OSError):
            if stacks.Dump.parse(self._read()).signal is None:  # word of a crash must stay
                os.ftruncate(trace, 0)
                os.kill(pid, DUMP_SIGNAL)

    def wait(self, deadline: float) -> stacks.Dump:
        """It is whole once it has stopped growing."""
        before, data = b"", self._read()
        while not (data and data == before) and (data or time.monotonic() < deadline):
            time.sleep(2 * _ROUND_SECONDS)
            before, data = data, self._read()
        return stacks.Dump.parse(data)

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            return os.pread(self._trace, os.fstat(self._trace).st_size, 0)
        return b""


def _folder_of(pulse: Pulse) -> RunFolder:
    return tracked(RunFolder(Path(os.fsdecode(pulse.folder))))


def _state_of(pid: int) -> str | None:
    """None for one that has ended."""
    with contextlib.suppress(psutil.Error):
        return None if (state := psutil.Process(pid).status()) == psutil.STATUS_ZOMBIE else state
    return None
