"""Starts the followers for `devices: N`, as children of rank 0."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import IO

from tui_trainer.launch.distributed.crew import Crew
from tui_trainer.launch.distributed.lifeline import Lifeline
from tui_trainer.run import signals
from tui_trainer.run.placement import Placement

_LONGEST_LINE = 1 << 16
_EXIT_SECONDS = 2.0


class OwnCrew(Crew):
    """Its processes end, at the latest, with the thread that made it."""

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

    def _start(self, rank: int, size: int) -> Lifeline:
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
        return Lifeline(ours)

    def _fate_of(self, rank: int) -> str:
        try:
            code = self._processes[rank].wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "its process vanished"
        if code >= 0:
            return f"its process exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"its process was killed by {name}" + ", perhaps for lack of memory" * (name == "SIGKILL")


def _print_as(rank: int, stream: IO[bytes], descriptor: int) -> None:
    """As rank 0's own output, so it reaches the log. That includes the last words of a crash in C code."""
    with stream:
        while line := stream.readline(_LONGEST_LINE):
            final = line.rstrip(b"\r\n").rpartition(b"\r")[2]
            with contextlib.suppress(OSError):
                os.write(descriptor, b"[rank %d] %s\n" % (rank, final))
