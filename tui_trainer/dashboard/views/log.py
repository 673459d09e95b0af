"""The end of `train.log`, or the lines of all of it that hold a text."""

import os
import re
import time
from collections import deque
from pathlib import Path

from textual.app import ComposeResult

from tui_trainer.dashboard.lines import Line, Span, key_hint, tail
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets.table import Rows, WrappedTable
from tui_trainer.run.text import plural

_STAMPED = re.compile(r"(\d{4}-\d\d-\d\d )(\d\d:\d\d:\d\d )(INFO|WARNING|ERROR) (.*)", re.DOTALL)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_ROLES = {"INFO": "", "WARNING": "warning", "ERROR": "bad"}
_DATED_FROM_WIDTH = 150
_REST_SECONDS = 1.25  # after new lines: each scroll sends most of the screen again
LINES_KEPT = 10_000
_LONGEST_LINE = 2000
_CHUNK_BYTES = 1 << 18
_BACKLOG_BYTES = 1 << 20


class LogTail:
    """In bounded memory, however fast the file grows."""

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


class LogView(View):
    _rests_until = 0.0

    def compose(self) -> ComposeResult:
        self._tail = LogTail(self.session.folder.log)
        self.table = WrappedTable(self._rows, indent=len("00:00:00 "))
        yield self.table

    def work(self, deadline: float) -> bool:
        if (self._tail.path, self._tail.query) != (self.session.folder.log, self.query_text):
            self._tail = LogTail(self.session.folder.log, self.query_text)
            self.table.following = True
        elif self._tail.caught_up and time.monotonic() < self._rests_until:
            return False
        seen, dropped = self._tail.seen, self._tail.seen - len(self._tail.lines)
        self._tail.read(deadline)
        self.table.top -= self._tail.seen - len(self._tail.lines) - dropped  # what is being read stays put
        if seen and self._tail.seen > seen:
            self._rests_until = time.monotonic() + _REST_SECONDS
        return not self._tail.caught_up

    def _rows(self, width: int) -> Rows:
        log = self._tail
        title = f"log: {plural(log.seen, 'line')} with {log.query}" if log.query else "log"
        caption = [Span(tail(f"{self.session.folder}/{log.path.name}", width // 2), "muted")]
        if not self.table.following:
            caption = key_hint("end", "follows again")
        empty = "searching …" if not log.caught_up else "no line holds that" if log.query else "nothing yet"
        return Rows(title, [], len(log.lines), lambda at: [self._line(log.lines[at], width)], empty, caption)

    def _line(self, text: str, width: int) -> Line:
        text, stamp, role = _COLOUR_CODE.sub("", text), "", ""
        if parts := _STAMPED.fullmatch(text):
            date, clock, level, text = parts.groups()
            stamp, role = date + clock if width >= _DATED_FROM_WIDTH else clock, _ROLES[level]
            text = f"{level.lower()}: {text}" if role else text
        query = self._tail.query
        pieces = re.split(f"({re.escape(query)})", text, flags=re.IGNORECASE) if query else [text]
        found = (Span(piece, "reverse warning" if index % 2 else role) for index, piece in enumerate(pieces))
        return [Span(stamp, "muted"), *found]
