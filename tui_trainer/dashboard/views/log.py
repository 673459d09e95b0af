"""The end of `train.log`, or the lines of all of it that hold a text."""

import os
import re
import time
from collections import deque
from pathlib import Path

from textual.app import ComposeResult

from tui_trainer.dashboard.lines import Line, Span, folded, key_hint, line_of, muted, tail
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets import Rows, Table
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
        self.path, self.query = path, query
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
        latest = (line.rstrip("\r").rpartition("\r")[2] for line in lines[-LINES_KEPT:])
        self.lines.extend(line[:_LONGEST_LINE] for line in latest)


class LogTable(Table):
    """Its rows are lines, which are folded where they are too long."""

    def body(self, rows: Rows, width: int, room: int) -> tuple[int, list[Line]]:
        def fill(indexes: range) -> list[list[Line]]:
            blocks: list[list[Line]] = []
            for index in indexes:
                if sum(map(len, blocks)) >= room:
                    break
                blocks.append(folded(line_of(rows.cells(rows.items[index])[0]), width, len("00:00:00 ")))
            return blocks

        blocks = fill(range(len(rows.items))[::-1])[::-1]
        self._settle(max(len(blocks), 1))
        blocks = blocks if self.following else fill(range(self.top, len(rows.items)))
        body = [line for block in blocks for line in block]
        return len(blocks), body[-room:] if self.following else body[:room]


class LogView(View):
    _rests_until = 0.0

    def compose(self) -> ComposeResult:
        self._tail = LogTail(self.session.folder.log)
        yield LogTable(self._rows, follows=True)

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
        place = muted(tail(f"{self.session.folder}/{log.path.name}", width // 2))
        caption = place if self.table.following else key_hint("end", "follows again")
        empty = "searching …" if not log.caught_up else "no line holds that" if log.query else "nothing yet"
        return Rows(title, [], log.lines, lambda text: [self._line(text, width)], empty, caption)

    def _line(self, text: str, width: int) -> Line:
        text, stamp, role = _COLOUR_CODE.sub("", text), "", ""
        if parts := _STAMPED.fullmatch(text):
            date, clock, level, text = parts.groups()
            stamp, role = date + clock if width >= _DATED_FROM_WIDTH else clock, _ROLES[level]
            text = f"{level.lower()}: {text}" if role else text
        query = self._tail.query
        pieces = re.split(f"({re.escape(query)})", text, flags=re.IGNORECASE) if query else [text]
        found = (Span(piece, "reverse warning" if index % 2 else role) for index, piece in enumerate(pieces))
        return [muted(stamp), *found]
