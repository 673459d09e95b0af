"""A scrolling list of any length. Only the rows in sight are ever made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from textual import events

from tui_trainer.dashboard.lines import Line, Span, box, fit, folded, gap, joined, note, spread, width_of
from tui_trainer.dashboard.widgets.panel import Panel

_GAP = 2


class Column(NamedTuple):
    title: str = ""
    right: bool = False
    need: int = 0  # where room is short, columns with the highest number go first; those with 0 stay
    least: int = 0  # if set, the column may be squeezed to this width
    role: str = "muted"


@dataclass
class Rows:
    title: str
    columns: Sequence[Column]
    count: int
    row: Callable[[int], Sequence[Line]]
    empty: str = ""
    caption: Line = field(default_factory=list)
    airy: int = 0

    @classmethod
    def of(cls, title: str, columns: Sequence[Column], rows: Sequence[Sequence[Line]], **rest: Any) -> "Rows":
        """For a few rows that are made already."""
        return cls(title, columns, len(rows), rows.__getitem__, **rest)


def tabulate(columns: Sequence[Column], rows: Sequence[Sequence[Line]], width: int, airy: int) -> list[Line]:
    """The header, if any column has a title, and the rows. Columns part by up to `airy` more cells."""
    if any(column.title for column in columns):
        rows = [[[Span(column.title, column.role)] for column in columns], *rows]
    widths = {index: max((width_of(row[index]) for row in rows), default=0) for index in range(len(columns))}
    widths = _narrowed(columns, {index: size for index, size in widths.items() if size}, width)
    spare = width - sum(widths.values()) - _GAP * (len(widths) - 1)
    between = gap(_GAP + min(max(spare // len(columns), 0), airy))
    return [
        joined((fit(row[index], size, right=columns[index].right) for index, size in widths.items()), between)
        for row in rows
    ]


def _narrowed(columns: Sequence[Column], widths: dict[int, int], room: int) -> dict[int, int]:
    def floor(index: int) -> int:
        return min(columns[index].least or widths[index], widths[index])

    for index in sorted(widths, key=lambda index: (columns[index].need, index), reverse=True):
        if columns[index].need and sum(floor(kept) + _GAP for kept in widths) - _GAP > room:
            del widths[index]
    widths = {index: min(size, room) for index, size in widths.items()}
    for _ in range(sum(size + _GAP for size in widths.values()) - _GAP - room):
        if squeezable := [index for index in widths if widths[index] > floor(index)]:
            widths[max(squeezable, key=lambda index: widths[index])] -= 1
    return widths


class Table(Panel):
    """With `selects`, keys move a cursor, and a click on the selected row presses enter."""

    def __init__(
        self,
        source: Callable[[int], Rows],
        *,
        selects: bool = False,
        follows: bool = False,
        framed: bool = True,
        id: str | None = None,
    ) -> None:
        """`source` is given the width inside the frame. With `follows` the end stays in sight.

        Without a frame, as in a dialog, the title is the first row and the caption the last.
        """
        super().__init__(id=id)
        self.cursor = self.top = 0
        self.following = follows
        self._source, self._selects, self._follows = source, selects, follows
        self._framed = framed
        self._count, self._page, self._first_row = 0, 1, 1

    def draw(self, width: int, height: int) -> list[Line]:
        inner = width - 4 if self._framed else width
        rows = self._source(inner)
        self._count, self._first_row = rows.count, 2 if any(column.title for column in rows.columns) else 1
        count, body = self._body(rows, inner, max(height - 1 - self._first_row, 1))
        body = body if count else note(rows.empty, inner, height - 2)
        place = f"{self.top + 1:,}–{self.top + count:,} of {rows.count:,}"
        foot = [Span(place, "muted")] if count < rows.count else []
        if self._framed:
            return box(rows.title, body, width, height, caption=rows.caption, foot=foot)
        filler: list[Line] = [[] for _ in range(height - 2 - len(body))]
        return [[Span(rows.title, "bold")], *body, *filler, spread(rows.caption, foot, width)]

    def _body(self, rows: Rows, width: int, room: int) -> tuple[int, list[Line]]:
        """How many rows are in sight, and their lines."""
        self._page = room
        self._settle()
        if not (shown := range(self.top, min(self.top + room, rows.count))):
            return 0, []
        body = tabulate(rows.columns, [rows.row(index) for index in shown], width, rows.airy)
        if self._selects:
            at = self._first_row - 1 + self.cursor - self.top
            body[at] = [Span(span.text, f"{span.role} selected") for span in fit(body[at], width)]
        return len(shown), body

    def action_move(self, rows: int) -> None:
        if self._selects:
            self.cursor += rows
        else:
            self.top += rows
            self.following = self._follows and rows > 0 and self.top >= self._count - self._page
        self._settle()
        self.post_message(Panel.Stale())

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self._page)

    def action_jump(self, direction: int) -> None:
        self.action_move(direction * self._count)

    def _settle(self) -> None:
        self.cursor = max(min(self.cursor, self._count - 1), 0)
        if self._selects:
            self.top = min(max(self.top, self.cursor - self._page + 1), self.cursor)
        last_top = max(self._count - self._page, 0)
        self.top = last_top if self.following else min(max(self.top, 0), last_top)

    def on_click(self, event: events.Click) -> None:
        row = event.y - self._first_row
        if self._selects and 0 <= row < min(self._page, self._count - self.top):
            if self.top + row == self.cursor:
                self.app.simulate_key("enter")
            self.action_move(self.top + row - self.cursor)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1 if self._selects else -3)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1 if self._selects else 3)


class WrappedTable(Table):
    """Rows of one cell each, which are folded where they are too long. It follows their end."""

    def __init__(self, source: Callable[[int], Rows], indent: int) -> None:
        super().__init__(source, follows=True)
        self._indent = indent

    def _body(self, rows: Rows, width: int, room: int) -> tuple[int, list[Line]]:
        def fill(indexes: range) -> list[list[Line]]:
            blocks: list[list[Line]] = []
            for index in indexes:
                if sum(map(len, blocks)) >= room:
                    break
                blocks.append(folded(rows.row(index)[0], width, self._indent))
            return blocks

        blocks = fill(range(rows.count)[::-1])[::-1]
        self._page = max(len(blocks), 1)
        self._settle()
        blocks = blocks if self.following else fill(range(self.top, rows.count))
        body = [line for block in blocks for line in block]
        return len(blocks), body[-room:] if self.following else body[:room]
