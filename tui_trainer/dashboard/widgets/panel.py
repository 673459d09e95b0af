"""The widget under everything that we draw. Only the rows that changed are rendered again."""

from collections.abc import Callable, Sequence
from itertools import groupby

from rich.segment import Segment
from textual import events
from textual.color import TRANSPARENT
from textual.filter import ANSIToTruecolor
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from tui_trainer.dashboard.lines import Line, fit
from tui_trainer.dashboard.theme import style_of

Draw = Callable[[int, int], Sequence[Line]]


class Panel(Widget):
    """Shows what `draw(width, height)` returns, whenever it is told to redraw."""

    ALLOW_SELECT = False

    class Stale(Message):
        """Asks the page to redraw, after a click or a resize. After a key it does so anyway."""

        def can_replace(self, message: Message) -> bool:
            return isinstance(message, Panel.Stale)

    def __init__(self, draw: Draw | None = None, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.auto_links = False
        self._draw = draw
        self._lines: Sequence[Line] = ()
        self._strips: dict[int, Strip] = {}
        self._strips_for = (0, "")

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return self._draw(width, height) if self._draw else ()

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        old, new = self._lines, self.draw(width, height)[:height]
        self._lines = new
        changed = [row for row in range(max(len(old), len(new))) if _row(old, row) != _row(new, row)]
        for row in changed:
            self._strips.pop(row, None)
        if changed:
            self.refresh(*(Region(0, row, width, 1) for row in changed))

    def on_resize(self) -> None:
        self.redraw()

    def render_lines(self, crop: Region) -> list[Strip]:
        """Past Textual's styling, which we do not use and which costs as much as all our drawing."""
        width, theme = self.size.width, self.app.theme
        if self._strips_for != (width, theme):
            self._strips, self._strips_for = {}, (width, theme)
        for row in crop.line_range:
            if row not in self._strips:
                self._strips[row] = self._strip(row, width, theme)
        return [self._strips[row].crop(crop.x, crop.right) for row in crop.line_range]

    def _strip(self, row: int, width: int, theme: str) -> Strip:
        runs = groupby(fit(_row(self._lines, row), width), lambda span: span.role)
        segments = [Segment("".join(span.text for span in run), style_of(role, theme)) for role, run in runs]
        for entry in self.app.get_line_filters():
            if not isinstance(entry, ANSIToTruecolor):  # in RGB our colours would take twice the bytes
                segments = entry.apply(segments, TRANSPARENT)
        return Strip(segments, width)

    def on_click(self, event: events.Click) -> None:
        position = 0
        for span in _row(self._lines, event.y):
            position += span.width
            if position > event.x:
                if span.key:
                    event.stop()
                    self.app.simulate_key(span.key)
                return


class Paragraph(Panel):
    """As high as its lines."""

    def __init__(self, lines: Callable[[int], list[Line]]) -> None:
        super().__init__(lambda width, _: lines(width))

    def get_content_height(self, container: object, viewport: object, width: int) -> int:
        return len(self.draw(width, 0))


def _row(lines: Sequence[Line], row: int) -> Line:
    return lines[row] if 0 <= row < len(lines) else []
