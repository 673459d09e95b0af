"""The widget under everything that we draw, and a scrolling table of any length."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rich.segment import Segment
from textual import events, getters
from textual.color import TRANSPARENT
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from tui_trainer.dashboard.lines import (
    Line,
    Part,
    Span,
    box,
    fit,
    gap,
    joined,
    line_of,
    muted,
    note,
    spread,
    width_of,
)
from tui_trainer.dashboard.terminal.app import TerminalApp
from tui_trainer.dashboard.theme import DARK, style_of

Row = Sequence[Part]

_GAP = 2  # between columns


class PaintedApp(TerminalApp[str]):
    """All colours come from here and none from CSS, which Textual would parse and apply anew for a theme."""

    theme_name = DARK

    def paint(self, line: Line, width: int) -> Strip:
        runs = groupby(fit(line, width), lambda span: span.role)
        segments = [
            Segment("".join(span.text for span in run), style_of(role, self.theme_name)) for role, run in runs
        ]
        for entry in self.get_line_filters():
            segments = entry.apply(segments, TRANSPARENT)
        return Strip(segments, width)


class Panel(Widget, inherit_css=False):
    """Shows what `draw(width, height)` returns. Only the rows that changed are rendered again."""

    ALLOW_SELECT = False
    app = getters.app(PaintedApp)

    class Stale(Message):
        """Asks the page to redraw, after a click or a resize. After a key it does so anyway."""

        def can_replace(self, message: Message) -> bool:
            return isinstance(message, Panel.Stale)

    def __init__(self, draw: Callable[[int, int], list[Line]], *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.draw, self.auto_links = draw, False
        self._lines: dict[int, Line] = {}
        self._strips: dict[int, Strip] = {}
        self._strips_for = (0, "")

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        old, self._lines = self._lines, dict(enumerate(self.draw(width, height)[:height]))
        changed = [row for row in old | self._lines if old.get(row) != self._lines.get(row)]
        for row in changed:
            self._strips.pop(row, None)
        if changed:
            self.refresh(*(Region(0, row, width, 1) for row in changed))

    def on_resize(self, event: events.Resize) -> None:
        if not self.app.holds_frames:  # or else its page is about to be redrawn
            self.redraw()

    def render_lines(self, crop: Region) -> list[Strip]:
        """Past Textual's styling, which we do not use and which costs as much as all our drawing."""
        width, theme = self.size.width, self.app.theme_name
        if self._strips_for != (width, theme):
            self._strips, self._strips_for = {}, (width, theme)
        for row in crop.line_range:
            if row not in self._strips:
                self._strips[row] = self._strip(row, width)
        return [self._strips[row].crop(crop.x, crop.right) for row in crop.line_range]

    def _strip(self, row: int, width: int) -> Strip:
        return self.app.paint(self._lines.get(row, []), width)

    def on_click(self, event: events.Click) -> None:
        keys = [span.key for span in self._lines.get(event.y, []) for _ in range(span.width)]
        if event.x < len(keys) and keys[event.x]:
            event.stop()
            self.app.simulate_key(keys[event.x])


class Column(NamedTuple):
    title: str = ""
    right: bool = False
    need: int = 0  # where room is short, columns with the highest number go first; those with 0 stay
    least: int = 0  # if set, the column may be squeezed to this width
    role: str = "muted"


class Rows(NamedTuple):
    title: str
    columns: Sequence[Column]
    items: Sequence[Any]
    cells: Callable[[Any], Row] = list  # of an item, made only once it is in sight
    empty: str = ""
    caption: Part = ""
    airy: int = 0  # further cells between columns, where there is room


class Table(Panel):
    """Shows what `source(width)` returns, for the width inside its frame.

    With `selects`, keys move a cursor, and a click on the selected row presses enter. With `follows` the
    end stays in sight. Without a frame, as in a dialog, the title is the first row and the caption the last.
    """

    def __init__(
        self, source: Callable[[int], Rows], selects: bool = False, follows: bool = False, framed: bool = True
    ) -> None:
        super().__init__(self._draw)
        self.cursor = self.top = 0
        self.following = follows
        self._source, self._selects, self._follows, self._framed = source, selects, follows, framed
        self._count, self._page, self._first_row = 0, 1, 1

    @property
    def selected(self) -> Any:
        """The item under the cursor, or None."""
        items = self._source(0).items
        return items[min(self.cursor, len(items) - 1)] if items else None

    def _draw(self, width: int, height: int) -> list[Line]:
        inner = width - 4 if self._framed else width
        rows = self._source(inner)
        self._count, self._first_row = len(rows.items), 1 + any(column.title for column in rows.columns)
        shown, body = self.body(rows, inner, max(height - 1 - self._first_row, 1))
        body = body if shown else note(rows.empty, inner, height - 2)
        place = f"{self.top + 1:,}–{self.top + shown:,} of {self._count:,}"
        foot = muted(place if shown < self._count else "")
        if self._framed:
            return box(rows.title, body, width, height, rows.caption, foot)
        filler: list[Line] = [[]] * (height - 2 - len(body))
        return [[Span(rows.title, "bold")], *body, *filler, spread(rows.caption, foot, width)]

    def body(self, rows: Rows, width: int, room: int) -> tuple[int, list[Line]]:
        """How many rows are in sight, and their lines."""
        self._settle(room)
        if not (shown := range(self.top, min(self.top + room, self._count))):
            return 0, []
        body = _tabulate(rows.columns, [rows.cells(rows.items[index]) for index in shown], width, rows.airy)
        if self._selects:
            at = self._first_row - 1 + self.cursor - self.top
            body[at] = [Span(span.text, f"{span.role} selected") for span in fit(body[at], width)]
        return len(shown), body

    def _settle(self, page: int) -> None:
        """Brings the cursor and the first row into range, for a page of this many rows."""
        self._page, self.cursor = page, max(min(self.cursor, self._count - 1), 0)
        if self._selects:
            self.top = min(max(self.top, self.cursor - page + 1), self.cursor)
        last_top = max(self._count - page, 0)
        self.top = last_top if self.following else min(max(self.top, 0), last_top)

    def action_move(self, rows: int) -> None:
        if self._selects:
            self.cursor += rows
        else:
            self.top += rows
            self.following = self._follows and rows > 0 and self.top >= self._count - self._page
        self._settle(self._page)
        self.post_message(Panel.Stale())

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self._page)

    def action_jump(self, direction: int) -> None:
        self.action_move(direction * self._count)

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


def _tabulate(columns: Sequence[Column], rows: Sequence[Row], width: int, airy: int) -> list[Line]:
    """The header, if any column has a title, and the rows."""
    if any(column.title for column in columns):
        rows = [[Span(column.title, column.role) for column in columns], *rows]
    cells = [[line_of(cell) for cell in row] for row in rows]
    widest = [max(width_of(row[index]) for row in cells) for index in range(len(columns))]
    widths = _narrowed(columns, {index: size for index, size in enumerate(widest) if size}, width)
    spare = width - sum(widths.values()) - _GAP * (len(widths) - 1)
    between = gap(_GAP + min(max(spare // len(columns), 0), airy))
    return [
        joined((fit(row[index], size, right=columns[index].right) for index, size in widths.items()), between)
        for row in cells
    ]


def _narrowed(columns: Sequence[Column], widths: dict[int, int], room: int) -> dict[int, int]:
    least = {index: min(columns[index].least or size, size) for index, size in widths.items()}
    for index in sorted(widths, key=lambda index: (columns[index].need, index), reverse=True):
        if columns[index].need and sum(least[kept] + _GAP for kept in widths) - _GAP > room:
            del widths[index]
    widths = {index: min(size, room) for index, size in widths.items()}
    for _ in range(sum(size + _GAP for size in widths.values()) - _GAP - room):
        if squeezable := [index for index in widths if widths[index] > least[index]]:
            widths[max(squeezable, key=lambda index: widths[index])] -= 1
    return widths
