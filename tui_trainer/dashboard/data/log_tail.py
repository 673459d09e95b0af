"""The end of a log file, or the last of its lines that hold a text, however fast it grows."""

import os
import time
from collections import deque
from pathlib import Path

LINES_KEPT = 10_000
_LONGEST_LINE = 2000
_CHUNK_BYTES = 1 << 18
_BACKLOG_BYTES = 1 << 20


class LogTail:
    def __init__(self, path: Path, query: str = "") -> None:
        self.path = path
        self.query = query
        self.lines: deque[str] = deque(maxlen=LINES_KEPT)
        self.seen = 0  # lines, those no longer kept included
        self.caught_up = False
        self._offset = 0
        self._unfinished = b""

    def read(self, deadline: float) -> None:
        while chunk := self._next_chunk():
            whole, newline, rest = (self._unfinished + chunk).rpartition(b"\n")
            self._unfinished = rest[-4 * _LONGEST_LINE :]
            if newline:
                self._add(whole.decode(errors="replace"))
            if time.monotonic() > deadline:
                break
        self.caught_up = len(chunk) < _CHUNK_BYTES

    def _next_chunk(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                if not self.query and size - self._offset > _BACKLOG_BYTES:
                    file.seek(size - _BACKLOG_BYTES // 2)
                    file.readline(_CHUNK_BYTES)
                    self.lines.clear()
                    self._offset, self._unfinished = file.tell(), b""
                file.seek(self._offset)
                chunk = file.read(_CHUNK_BYTES)
        except OSError:
            return b""
        self._offset += len(chunk)
        return chunk

    def _add(self, text: str) -> None:
        query = self.query.lower()
        if query not in text.lower():
            return
        lines = [line for line in text.split("\n") if query in line.lower()] if query else text.split("\n")
        self.seen += len(lines)
        # A progress bar redraws its line after a carriage return, and only the last state counts.
        self.lines.extend(
            line.rstrip("\r").rpartition("\r")[2][:_LONGEST_LINE] for line in lines[-LINES_KEPT:]
        )
