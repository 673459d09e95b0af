"""A chart for every scalar, in a grid that a filter narrows."""

from functools import partial

from textual import events
from textual.app import ComposeResult
from textual.containers import Container
from textual.dom import DOMNode

from tui_trainer.dashboard.chart.curves import build_chart
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.data.facts import in_reading_order, metric_of
from tui_trainer.dashboard.lines import Line, Span, gap, muted, note, spread
from tui_trainer.dashboard.shortcuts import Shortcut, relabelled
from tui_trainer.dashboard.views.base import ChartPanel, ChartView, show
from tui_trainer.dashboard.views.enlarged import EnlargedChart
from tui_trainer.dashboard.widgets import Panel
from tui_trainer.run.text import plural

_MOST_ACROSS = _MOST_DOWN = 3
_LEAST_WIDTH, _LEAST_HEIGHT = 38, 9


class ChartsView(ChartView):
    _across = _down = 1
    _first = 0

    def compose(self) -> ComposeResult:
        self._names: list[str] = []
        self._cells = [ChartPanel(partial(self._chart, slot)) for slot in range(_MOST_ACROSS * _MOST_DOWN)]
        self._grid = Container(*self._cells, id="grid")
        self._empty = Panel(self._nothing)
        self._summary = Panel(self._summary_line, id="summary")
        self.closeup = EnlargedChart(self.session, self.changed)
        yield from (self._grid, self._empty, self._summary, self.closeup)

    def scopes(self) -> dict[str, DOMNode]:
        return {"charts": self, "enlarged": self.closeup, "chart": self, "list": self}

    def hints(self) -> list[Shortcut]:
        if self.closeup.is_open:
            return relabelled(super().hints(), {"slash": "", "enter": "grid"})
        return relabelled(self.session.offered("charts", "chart"), {"left": "", "right": ""})

    def back(self) -> bool:
        was_open, self.closeup.is_open = self.closeup.is_open, False
        return was_open or super().back()

    def work(self, deadline: float) -> bool:
        return self.closeup.is_open and self.closeup.work(deadline)

    @property
    def _index(self) -> int:
        return self._names.index(self.closeup.scalar) if self.closeup.scalar in self._names else 0

    def prepare(self) -> None:
        words = self.query_text.lower().split()
        found = (name for name in self.session.names if all(word in name.lower() for word in words))
        if (names := in_reading_order(found)) != self._names:
            self._names = names
            self._edits += 1
        self._select(0)
        count, (width, height) = len(self._names), self.size
        self.closeup.is_open &= count > 0
        self._across = max(min(width // _LEAST_WIDTH, _MOST_ACROSS, 2 if count == 4 else count), 1)
        self._down = max(min((height - 1) // _LEAST_HEIGHT, _MOST_DOWN, -(-count // self._across)), 1)
        row, rows = self._index // self._across, -(-count // self._across)
        top = max(min(self._first // self._across, row, rows - self._down), row - self._down + 1, 0)
        self._first = top * self._across
        styles = self._grid.styles
        if (styles.grid_size_columns, styles.grid_size_rows) != (self._across, self._down):
            styles.grid_size_columns, styles.grid_size_rows = self._across, self._down
        for slot, cell in enumerate(self._cells):
            show(cell, slot < self._across * self._down)
        show(self._grid, count > 0 and not self.closeup.is_open)
        show(self._empty, count == 0)
        show(self._summary, not self.closeup.is_open)
        show(self.closeup, self.closeup.is_open)

    def _chart(self, slot: int) -> Chart | None:
        if self._first + slot >= len(self._names):
            return None
        name = self._names[self._first + slot]
        chart = build_chart(self.session, name, name)
        chart.frame = "bold accent" if name == self.closeup.scalar else "frame"
        return chart

    def _nothing(self, width: int, height: int) -> list[Line]:
        text = "no name matches the filter" if self.query_text else "nothing is logged yet"
        return note(text, width, height)

    def _summary_line(self, width: int, height: int) -> list[Line]:
        count, page = len(self._names), self._across * self._down
        place = plural(count, "chart")
        if count > page:
            last = f"–{min(self._first + page, count)}" if page > 1 else ""
            place = f"{self._first + 1}{last} of {place}, ↑↓ for more"
        left = [gap(), muted(place)]
        if self.query_text:
            left += [muted(" matching "), Span(self.query_text, "accent")]
        drawn = f"by {self.session.options.axis}, smoothing {self.session.options.smoothing} "
        return [spread(left, muted(drawn), width)]

    def _select(self, offset: int) -> None:
        if self._names:
            self.closeup.scalar = self._names[min(max(self._index + offset, 0), len(self._names) - 1)]
            self.metric = metric_of(self.closeup.scalar)

    def action_show(self, name: str) -> None:
        self.query_text, self.closeup.scalar, self.closeup.is_open = "", name, True
        self.changed()

    def action_enlarge(self) -> None:
        self.closeup.is_open = not self.closeup.is_open

    def action_move(self, rows: int) -> None:
        self._select(rows if self.closeup.is_open else rows * self._across)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self._down)

    def action_jump(self, direction: int) -> None:
        if self.closeup.is_open:
            self.closeup.move_cursor(direction * self.size.width)
        else:
            self._select(direction * len(self._names))

    def action_across(self, offset: int) -> None:
        if self.closeup.is_open:
            self.closeup.move_cursor(offset)
        else:
            self._select(offset)

    def on_click(self, event: events.Click) -> None:
        """The first click selects, and the second enlarges."""
        for index, cell in enumerate(self._cells, self._first):
            if cell.drawing.lines and cell.region.contains_point(event.screen_offset):
                self.closeup.is_open = index == self._index
                self._select(index - self._index)
                self.changed()

    def on_mouse_scroll_up(self) -> None:
        self.app.simulate_key("up")

    def on_mouse_scroll_down(self) -> None:
        self.app.simulate_key("down")
