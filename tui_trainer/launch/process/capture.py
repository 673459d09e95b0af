"""Catches all that this process and its children print, also from C code, by the file descriptors."""

import contextlib
import io
import os
import select
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tui_trainer.run import linux
from tui_trainer.run.nonblocking import write_unless_stalled
from tui_trainer.run.text import printable

_PIPE_BYTES = 1 << 20  # C code that prints while it holds the GIL must never find the pipe full
_LONGEST_LINE = 1 << 16

_originals: set[int] = set()


@dataclass
class _Stream:
    is_error: bool
    on_terminal: bool
    unfinished: bytes = b""  # the line under way; it begins with a carriage return if it is being redrawn


class OutputCapture:
    """Inside the context, `out` and `err` lead to where descriptors 1 and 2 led before."""

    def __init__(self) -> None:
        self.on_lines: Callable[[str], None] | None = None
        self.on_bytes: Callable[[bytes, bool], None] | None = None  # at once, and whether from stderr
        self.on_redraw: Callable[[str], None] | None = None  # the state of a progress bar
        self.out, self.err = keep_copy(1), keep_copy(2)
        self._streams: dict[int, _Stream] = {}
        self._reading = threading.Lock()

    def __enter__(self) -> Self:
        _flush_streams()
        for descriptor in (1, 2):
            reader, writer = os.pipe()
            linux.widen_pipe(writer, _PIPE_BYTES)
            os.set_blocking(reader, False)
            self._streams[reader] = _Stream(is_error=descriptor == 2, on_terminal=os.isatty(descriptor))
            os.dup2(writer, descriptor)
            os.close(writer)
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
        for descriptor in (*self._streams, self._wake, self._waker):
            os.close(descriptor)

    def release(self) -> None:
        """Close `out` and `err`."""
        for descriptor in (self.out, self.err):
            _originals.discard(descriptor)
            os.close(descriptor)

    def tell(self, text: str) -> None:
        """Print past the capture."""
        write_unless_stalled(self.out, f"{printable(text)}\n".encode(errors="backslashreplace"))

    def drain(self) -> None:
        """Deliver all that has been printed so far."""
        _flush_streams()
        for reader, stream in self._streams.items():
            self._read(reader, _PIPE_BYTES)
            with self._reading:
                if stream.unfinished:
                    self._take(stream, b"\n")

    def _pump(self) -> None:
        while self._wake not in (ready := select.select([*self._streams, self._wake], [], [])[0]):
            for reader in ready:
                self._read(reader, _LONGEST_LINE)

    def _read(self, reader: int, size: int) -> None:
        with self._reading, contextlib.suppress(BlockingIOError):
            if data := os.read(reader, size):
                self._take(self._streams[reader], data)

    def _take(self, stream: _Stream, data: bytes) -> None:
        """Only a terminal sees a progress bar move. Anything else gets the last state of its line."""
        earlier = stream.unfinished
        whole, rest = split_lines(earlier + data)
        stream.unfinished = rest
        if self.on_bytes is not None:
            # A line that is not being redrawn may be a prompt, which cannot wait for its end.
            plain = (whole + _unless_redrawn(rest)).removeprefix(_unless_redrawn(earlier))
            if shown := data if stream.on_terminal else plain:
                self.on_bytes(shown, stream.is_error)
        if self.on_lines is not None and whole:
            self.on_lines(whole.decode(errors="backslashreplace"))
        if self.on_redraw is not None and b"\r" in rest:
            self.on_redraw(printable(last_state(rest).decode(errors="replace").strip()))


def split_lines(data: bytes) -> tuple[bytes, bytes]:
    """The whole lines as they ended up, and the one under way."""
    *lines, rest = data.split(b"\n")
    rest = rest[max(0, rest.rfind(b"\r", 0, -1)) :]
    if len(rest) > _LONGEST_LINE:
        lines, rest = [*lines, rest], b""
    return b"".join(last_state(line) + b"\n" for line in lines), rest


def last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _unless_redrawn(line: bytes) -> bytes:
    return b"" if line.startswith(b"\r") else line.rstrip(b"\r")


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
