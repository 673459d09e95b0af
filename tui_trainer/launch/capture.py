"""Catches all that this process and its children print, also from C code, by the file descriptors."""

import contextlib
import fcntl
import io
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import Self

from tui_trainer.run.text import printable

_PIPE_BYTES = 1 << 20  # C code that prints while it holds the GIL must never find the pipe full
_LONGEST_LINE = 1 << 16

_originals: set[int] = set()


class Capture:
    """Inside the context, `out` and `err` lead to where descriptors 1 and 2 led before."""

    def __init__(self) -> None:
        self.on_lines: Callable[[str], None] | None = None
        self.on_bytes: Callable[[bytes, bool], None] | None = None  # at once, and whether from stderr
        self.out, self.err = keep_copy(1), keep_copy(2)
        self._unfinished: dict[int, bytes] = {}
        self._is_error: dict[int, bool] = {}
        self._reading = threading.Lock()

    def __enter__(self) -> Self:
        _flush_streams()
        for descriptor in (1, 2):
            reader, writer = os.pipe()
            with contextlib.suppress(OSError, AttributeError):
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            os.set_blocking(reader, False)
            os.dup2(writer, descriptor)
            os.close(writer)
            self._is_error[reader], self._unfinished[reader] = descriptor == 2, b""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        self._wake, self._waker = os.pipe()
        self._thread = threading.Thread(target=self._pump, name="capture", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.drain()
        os.dup2(self.out, 1)
        os.dup2(self.err, 2)
        os.write(self._waker, b".")
        self._thread.join()
        for descriptor in (*self._is_error, self._wake, self._waker):
            os.close(descriptor)

    def release(self) -> None:
        """Close `out` and `err`."""
        for descriptor in (self.out, self.err):
            _originals.discard(descriptor)
            os.close(descriptor)

    def tell(self, text: str) -> None:
        """Print past the capture."""
        with contextlib.suppress(OSError):
            os.write(self.out, f"{printable(text)}\n".encode(errors="backslashreplace"))

    def drain(self) -> None:
        """Deliver all that has been printed so far."""
        _flush_streams()
        for reader in self._is_error:
            self._read(reader, _PIPE_BYTES)
            with self._reading:
                rest, self._unfinished[reader] = self._unfinished[reader], b""
                self._deliver([rest] if rest else [])

    def _pump(self) -> None:
        while self._wake not in (ready := select.select([*self._is_error, self._wake], [], [])[0]):
            for reader in ready:
                self._read(reader, _LONGEST_LINE)

    def _read(self, reader: int, size: int) -> None:
        with self._reading, contextlib.suppress(BlockingIOError):
            data = os.read(reader, size)
            if self.on_bytes is not None and data:
                self.on_bytes(data, self._is_error[reader])
            *lines, rest = (self._unfinished[reader] + data).split(b"\n")
            rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            self._unfinished[reader] = rest
            self._deliver(lines)

    def _deliver(self, lines: list[bytes]) -> None:
        """Of a progress bar that redraws its line, only the last state is kept."""
        if lines and self.on_lines is not None:
            final = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
            self.on_lines(b"".join(line + b"\n" for line in final).decode(errors="backslashreplace"))


def keep_copy(descriptor: int) -> int:
    """A duplicate that forked loader workers let go of, lest they keep a terminal or a pipe open."""
    try:
        copy = os.dup(descriptor)
    except OSError:  # it was closed before we started
        copy = os.open(os.devnull, os.O_RDWR)
    _originals.add(copy)
    return copy


def point_at_nothing(*descriptors: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(nothing, descriptor, inheritable=descriptor <= 2)
    os.close(nothing)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


os.register_at_fork(after_in_child=lambda: point_at_nothing(*_originals))
