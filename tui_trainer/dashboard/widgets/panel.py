"""The widget under everything that we draw. It sends the terminal only the rows that changed."""

from collections.abc import Callable, Sequence

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.filter import ANSIToTruecolor, LineFilter
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tui_trainer.dashboard.lines import Line, fit, width_of
from tui_trainer.dashboard.theme import style_of

Draw = Callable[[int, int], Sequence[Line]]


class Panel(Widget):
    """Shows what `draw(width, height)` returns, whenever it is told to redraw."""

    ALLOW_SELECT = False

    def __init__(self, draw: Draw | None = None, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.auto_links = False
        self._draw = draw
        self._lines: Sequence[Line] = ()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return self._draw(width, height) if self._draw else ()

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        old, new = self._lines, self.draw(width, height)[:height]
        self._lines = new
        changed = [
            Region(0, row, width - _same_ending(_row(old, row), _row(new, row), width), 1)
            for row in range(max(len(old), len(new)))
            if _row(old, row) != _row(new, row)
        ]
        if changed:
            self.refresh(*changed)

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        width, theme = self.size.width, self.app.theme
        # Each change of style costs some 25 bytes, so blanks and like spans join their neighbour.
        runs: list[list[str]] = []
        for span in fit(_row(self._lines, y), width):
            if runs and (span.role == runs[-1][1] or _is_invisible(span.text, span.role, runs[-1][1])):
                runs[-1][0] += span.text
            elif span.text:
                runs.append([span.text, span.role])
        return Strip([Segment(text, style_of(role, theme)) for text, role in runs], width)

    def get_line_filters(self) -> Sequence[LineFilter]:
        """Leave our colours as they are: in RGB they would take twice the bytes."""
        return [entry for entry in self.app.get_line_filters() if not isinstance(entry, ANSIToTruecolor)]

    def on_click(self, event: events.Click) -> None:
        position = 0
        for span in _row(self._lines, event.y):
            position += cell_len(span.text)
            if position > event.x:
                if span.key:
                    event.stop()
                    self.app.simulate_key(span.key)
                return


def _row(lines: Sequence[Line], row: int) -> Line:
    return lines[row] if 0 <= row < len(lines) else []


def _same_ending(old: Line, new: Line, width: int) -> int:
    """How many cells at the right need not be sent again."""
    if width_of(old) != width or width_of(new) != width:
        return 0
    same = 0
    for before, after in zip(reversed(old), reversed(new), strict=False):
        if before != after:
            break
        same += cell_len(after.text)
    return min(same, width - 1)


def _is_invisible(text: str, *roles: str) -> bool:
    """Blanks look alike in all styles that have no background of their own."""
    words = " ".join(roles)
    return text.isspace() and not ("selected" in words or "reverse" in words or "on " in words)
