"""The other ranks, as rank 0 sees them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO

from tui_trainer.launch.distributed.connection import (
    Assignment,
    Connection,
    Done,
    Failed,
    Printed,
    Ready,
    Shutdown,
)
from tui_trainer.run import signals
from tui_trainer.run.events import RankReading
from tui_trainer.run.outcome import failed
from tui_trainer.run.placement import Placement

_LONGEST_LINE = 1 << 16
_EXIT_SECONDS = 2.0


class Peers:
    def __init__(
        self, place: Placement, lines: dict[int, Connection], how_gone: Callable[[int], str]
    ) -> None:
        """`how_gone` has words for a rank that vanished, such as "was killed by SIGKILL"."""
        self.place = place
        self.on_output: Callable[[str], None] = lambda _: None
        self.readings: dict[int, RankReading] = {}
        self.failures: dict[int, Failed] = {}  # in the order of arrival
        self._lines, self._how_gone = lines, how_gone
        self._reached: dict[int, Ready | Done] = {}
        self._is_shut_down = False
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(target=self._listen, args=item, name=f"rank {item[0]}", daemon=True)
            for item in lines.items()
        ]
        for thread in self._threads:
            thread.start()

    def assign(self, assignment: Assignment) -> None:
        self._reached.clear()
        for line in self._lines.values():
            line.send(assignment)

    def wait_until(self, stage: Ready | Done, seconds: float) -> bool:
        """Whether all have reached it. A failure or a shutdown ends the wait."""

        def reached() -> bool:
            return all(self._reached.get(rank) == stage for rank in self._lines)

        with self._changed:
            self._changed.wait_for(lambda: reached() or self.is_broken, seconds)
            return reached()

    @property
    def is_broken(self) -> bool:
        return self._is_shut_down or bool(self.failures)

    def cause(self, seconds: float = 0.0) -> tuple[int, Failed] | None:
        """The first rank that failed by itself, if there is one within this time."""

        def first() -> tuple[int, Failed] | None:
            return next((item for item in self.failures.items() if not item[1].is_secondary), None)

        with self._changed:
            return self._changed.wait_for(first, seconds)

    def shut_down(self, shutdown: Shutdown) -> None:
        with self._changed:
            if self._is_shut_down:
                return
            self._is_shut_down = True
            self._changed.notify_all()
        for line in self._lines.values():
            line.send(shutdown)

    def close(self, seconds: float) -> None:
        """After the shutdown. It hears the followers out, for this long each."""
        for thread, line in zip(self._threads, self._lines.values(), strict=True):
            thread.join(seconds)
            line.hang_up()
            thread.join()
            line.close()

    def _listen(self, rank: int, line: Connection) -> None:
        while (message := line.receive()) is not None:
            if isinstance(message, Printed):
                self.on_output("".join(f"[rank {rank}] {text}\n" for text in message.lines.splitlines()))
            elif isinstance(message, RankReading):
                self.readings[rank] = message
            else:
                self._note(rank, message)
        if not self._is_shut_down and rank not in self.failures:
            self._note(rank, Failed(failed(self._how_gone(rank))))

    def _note(self, rank: int, message: Ready | Done | Failed) -> None:
        with self._changed:
            if isinstance(message, Failed):
                self.failures = self.failures | {rank: message}
            else:
                self._reached[rank] = message
            self._changed.notify_all()


class SpawnedPeers(Peers):
    """For `devices: N`: children of rank 0, which end at the latest with the thread that made them."""

    def __init__(self, size: int) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._printers: list[threading.Thread] = []
        lines = {rank: self._start(rank, size) for rank in range(1, size)}
        super().__init__(Placement(0, size, 0, size), lines, self._fate_of)

    def close(self, seconds: float) -> None:
        super().close(seconds)
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.kill()
            process.wait()
        for printer in self._printers:
            printer.join(_EXIT_SECONDS)

    def _start(self, rank: int, size: int) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs, signals.blocked(signals.TO_THE_RUN):  # until it has its handlers
            process = self._processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __package__, str(rank), str(size), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # the terminal is rank 0's business
            )
        for stream, descriptor in ((process.stdout, 1), (process.stderr, 2)):
            printer = threading.Thread(target=_print_as, args=(rank, stream, descriptor), daemon=True)
            printer.start()
            self._printers.append(printer)
        return Connection(ours)

    def _fate_of(self, rank: int) -> str:
        try:
            code = self._processes[rank].wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "its process vanished"
        if code >= 0:
            return f"its process exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
        return f"its process was killed by {name}{hint}"


def _print_as(rank: int, stream: IO[bytes], descriptor: int) -> None:
    """As rank 0's own output, so it reaches the log. That includes the last words of a crash in C code."""
    with stream:
        while line := stream.readline(_LONGEST_LINE):
            final = line.rstrip(b"\r\n").rpartition(b"\r")[2]
            with contextlib.suppress(OSError):
                os.write(descriptor, b"[rank %d] %s\n" % (rank, final))
