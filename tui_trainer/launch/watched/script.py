"""The watched command's process: its environment, input, output and signals.

It has a session of its own, so that a terminal's hang-up does not reach it, and we pass on the other signals.
"""

import collections
import contextlib
import os
import select
import signal
import subprocess
import termios
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tui_trainer import watching
from tui_trainer.launch.process.capture import keep_copy, last_state, point_at_nothing, split_lines
from tui_trainer.run import linux
from tui_trainer.run.nonblocking import write_all

_STARTUP = Path(watching.__file__).with_name("startup")
_PIPE_BYTES = 1 << 20
_ROUND_SECONDS = 0.05
_LAST_WORDS_SECONDS = 2.0  # for children that outlive it and keep printing
_LINES_KEPT = 40
_ECHO_SECONDS = 0.2  # Ctrl+C comes twice where the shell waits for our parent
_TO_THE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGSTOP, signal.SIGCONT)  # as a terminal sends them
# If we are killed, this goes on reading the output, or the script would die of its next `print`.
_HEIR = "read _; exec <&2 2>/dev/null; cat; exec cat >/dev/null"


class Script:
    def __init__(
        self, command: Sequence[str], address: str, on_lines: Callable[[str], None], *, under_dashboard: bool
    ) -> None:
        """A dashboard will take the terminal, so under one the script's input comes through `type`."""
        self._on_lines = on_lines
        self.last_errors: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
        self.unfinished = ""  # such as a prompt, or a progress bar
        self._is_mid_line = False
        self._signalled = (0, 0.0)
        self._outlets = [keep_copy(1), keep_copy(2)]
        is_one_file = os.path.sameopenfile(*self._outlets)  # then one pipe keeps the order of the lines
        pipes, (lifeline, self._lifeline) = [os.pipe() for _ in range(1 if is_one_file else 2)], os.pipe()
        self._errors = len(pipes) - 1
        self._keyboard: int | None
        self._keyboard, its_input = os.openpty() if under_dashboard else (None, None)
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            command,
            stdin=its_input,
            stdout=pipes[0][1],
            stderr=pipes[-1][1],
            env={"PYTHONUNBUFFERED": "1", **os.environ, "PYTHONPATH": path, "TUI_TRAINER_WATCHER": address},
            close_fds=False,  # as for `<(...)`
            start_new_session=True,
        )
        self.pid, self._ended = self._process.pid, float("inf")
        if self._keyboard is not None and its_input is not None:
            os.set_blocking(self._keyboard, False)
            os.close(its_input)
        self._pumps = []
        for index, (reader, writer) in enumerate(pipes):
            linux.widen_pipe(writer, _PIPE_BYTES)
            os.close(writer)
            outlet = subprocess.DEVNULL if under_dashboard else self._outlets[index]
            with contextlib.suppress(OSError):
                heir = ["/bin/sh", "-c", _HEIR]
                subprocess.Popen(heir, stdin=lifeline, stdout=outlet, stderr=reader, start_new_session=True)
            self._pumps.append(threading.Thread(target=self._pump, args=(index, reader), daemon=True))
            self._pumps[-1].start()
        os.close(lifeline)

    @property
    def takes_input(self) -> bool:
        return self._keyboard is not None

    @property
    def hides_input(self) -> bool:
        """As while it asks for a password."""
        return self._keyboard is not None and not termios.tcgetattr(self._keyboard)[3] & termios.ECHO

    def type(self, data: bytes) -> None:
        """Nothing at all is Ctrl+D. Raises OSError."""
        assert self._keyboard is not None
        os.write(self._keyboard, data or b"\x04")

    def line_break(self) -> str:
        """What must come before a line of ours."""
        was_mid_line, self._is_mid_line = self._is_mid_line, False
        return "\n" if was_mid_line else ""

    def leave_terminal(self) -> None:
        write_all(self._outlets[1], self.line_break().encode())
        point_at_nothing(*self._outlets)

    def send_signal(self, number: int) -> None:
        (last, then), now = self._signalled, time.monotonic()
        if self._process.returncode is None and (number != last or now - then > _ECHO_SECONDS):
            self._signalled = number, now
            with contextlib.suppress(OSError):
                (os.killpg if number in _TO_THE_GROUP else os.kill)(self.pid, number)

    def poll(self) -> int | None:
        """Once it has ended and its output is through, its exit code, or minus the signal."""
        if (code := self._process.poll()) is not None and self._ended == float("inf"):
            self._ended = time.monotonic()
            for pump in self._pumps:
                pump.join()
            os.close(self._lifeline)
        return code

    def _pump(self, index: int, reader: int) -> None:
        rest, is_last = b"", False
        while not is_last:
            has_ended = self._ended < float("inf")
            is_last = time.monotonic() > self._ended + _LAST_WORDS_SECONDS
            if not select.select([reader], [], [], 0 if has_ended else _ROUND_SECONDS)[0]:
                is_last = has_ended
            elif data := os.read(reader, _PIPE_BYTES):
                write_all(self._outlets[index], data)
                self._is_mid_line = not data.endswith(b"\n")
                rest = self._keep(index, rest + data)
            else:
                break
        if rest:
            self._keep(index, rest + b"\n")
        os.close(reader)

    def _keep(self, index: int, data: bytes) -> bytes:
        whole, rest = split_lines(data)
        self.unfinished = last_state(rest).decode(errors="replace").strip()
        if lines := whole.decode(errors="backslashreplace"):
            with contextlib.suppress(Exception):  # whatever happens, the pipe must be emptied
                self._on_lines(lines)
            if index == self._errors:
                self.last_errors.extend(lines.splitlines())
        return rest
