"""The end of `train.log`, or the lines of all of it that hold a text."""

import re

from textual.app import ComposeResult

from tui_trainer.dashboard.actions import bindings
from tui_trainer.dashboard.data.log_tail import LogTail
from tui_trainer.dashboard.lines import Line, Span, tail
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets.table import Column, ListKeys, Rows, Table
from tui_trainer.run.text import plural

_STAMPED = re.compile(r"(\d{4}-\d\d-\d\d )(\d\d:\d\d:\d\d )(INFO|WARNING|ERROR) (.*)", re.DOTALL)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_ROLES = {"INFO": "", "WARNING": "warning", "ERROR": "bad"}
_DATED_FROM_WIDTH = 120


class LogView(ListKeys, View):
    SCOPES = ("log", "list")
    BINDINGS = bindings(*SCOPES)

    _shift = 0

    def compose(self) -> ComposeResult:
        self._tail = LogTail(self.session.folder.log)
        self.table = Table(self._rows, follows=True)
        yield self.table

    def work(self, deadline: float) -> bool:
        if (self._tail.path, self._tail.query) != (self.session.folder.log, self.query_text):
            self._tail = LogTail(self.session.folder.log, self.query_text)
            self.table.following = True
        dropped = self._tail.seen - len(self._tail.lines)
        self._tail.read(deadline)
        self.table.top -= self._tail.seen - len(self._tail.lines) - dropped  # what is being read stays put
        return not self._tail.caught_up

    def action_shift(self, direction: int) -> None:
        self._shift = max(self._shift + direction * (self.size.width // 2), 0)
        self.changed()

    def _rows(self, width: int) -> Rows:
        log = self._tail
        title = f"log: {plural(log.seen, 'line')} with {log.query}" if log.query else "log"
        caption = [Span(tail(f"{self.session.folder}/{log.path.name}", width // 2), "muted")]
        if not self.table.following:
            caption = [Span("end", "bold accent", "end"), Span(" follows again", "muted", "end")]
        empty = "searching …" if not log.caught_up else "no line holds that" if log.query else "nothing yet"
        return Rows(
            title,
            [Column(least=8)],
            len(log.lines),
            lambda index: [self._line(log.lines[index], width)],
            empty,
            caption,
        )

    def _line(self, text: str, width: int) -> Line:
        text, stamp, role = _COLOUR_CODE.sub("", text), "", ""
        if parts := _STAMPED.fullmatch(text):
            date, time, level, text = parts.groups()
            stamp, role = date * (width >= _DATED_FROM_WIDTH) + time, _ROLES[level]
            text = f"{level.lower()}: {text}" if role else text
        text = "…" * bool(self._shift) + text[self._shift : self._shift + width]
        query = self._tail.query
        pieces = re.split(f"({re.escape(query)})", text, flags=re.IGNORECASE) if query else [text]
        found = (Span(piece, "reverse warning" if index % 2 else role) for index, piece in enumerate(pieces))
        return [Span(stamp, "muted"), *found, Span(" ")]
