"""The end of `train.log`, or the lines of all of it that hold a text."""

import re
import time

from textual.app import ComposeResult

from tui_trainer.dashboard.data.log_tail import LogTail
from tui_trainer.dashboard.lines import Line, Span, tail
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets.table import Prose, Rows
from tui_trainer.run.text import plural

_STAMPED = re.compile(r"(\d{4}-\d\d-\d\d )(\d\d:\d\d:\d\d )(INFO|WARNING|ERROR) (.*)", re.DOTALL)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_ROLES = {"INFO": "", "WARNING": "warning", "ERROR": "bad"}
_DATED_FROM_WIDTH = 150
_REST_SECONDS = 1.25  # after new lines: each scroll sends most of the screen again


class LogView(View):
    _rests_until = 0.0

    def compose(self) -> ComposeResult:
        self._tail = LogTail(self.session.folder.log)
        self.table = Prose(self._rows, indent=len("00:00:00 "))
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
            caption = [Span("end", "bold accent", "end"), Span(" follows again", "muted", "end")]
        empty = "searching …" if not log.caught_up else "no line holds that" if log.query else "nothing yet"
        return Rows(
            title,
            [],
            len(log.lines),
            lambda index: [self._line(log.lines[index], width)],
            empty,
            caption,
        )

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
