"""A chart for every scalar, in a grid that a filter narrows."""

from functools import partial

from textual.app import ComposeResult
from textual.containers import Container

from tui_trainer.dashboard.actions import Action, relabelled
from tui_trainer.dashboard.chart.curves import build_chart
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.data.facts import in_reading_order, metric_of
from tui_trainer.dashboard.lines import Line, Span, gap, note, spread
from tui_trainer.dashboard.views.base import ChartPanel, ChartView, show
from tui_trainer.dashboard.views.enlarged import EnlargedChart
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.run.text import plural

_MOST_ACROSS = _MOST_DOWN = 3
_LEAST_WIDTH, _LEAST_HEIGHT = 38, 9


class ChartsView(ChartView):
    selected = ""
    enlarged = False

    def compose(self) -> ComposeResult:
        self._names: list[str] = []
        self._listed_for = (-1, "")
        self._across = self._down = 1
        self._first = 0
        self._cells = [ChartPanel(partial(self._chart, slot)) for slot in range(_MOST_ACROSS * _MOST_DOWN)]
        self._grid = Container(*self._cells, id="grid")
        self._empty = Panel(self._nothing)
        self._summary = Panel(self._summary_line, id="summary")
        self.closeup = EnlargedChart(self.session, self.options, self.changed)
        yield from (self._grid, self._empty, self._summary, self.closeup)

    def metric(self) -> str:
        return metric_of(self.selected)

    def hints(self) -> list[Action]:
        if self.enlarged:
            return relabelled(super().hints(), {"slash": "", "enter": "grid"})
        return [a for a in super().hints() if a.key in ("enter", "slash") or a.scope == "chart"]

    def back(self) -> bool:
        was_enlarged, self.enlarged = self.enlarged, False
        return was_enlarged or super().back()

    def work(self, deadline: float) -> bool:
        return self.enlarged and self.closeup.work(deadline)

    @property
    def _index(self) -> int:
        return self._names.index(self.selected) if self.selected in self._names else 0

    def _list_names(self) -> None:
        names = self.session.names
        if self._listed_for != (len(names), self.query_text):
            self._listed_for = (len(names), self.query_text)
            words = self.query_text.lower().split()
            self._names = in_reading_order(
                name for name in names if all(word in name.lower() for word in words)
            )
            self._edits += 1
        if self._names:
            self.closeup.metric_name = self.selected = self._names[self._index]

    def prepare(self) -> None:
        self._list_names()
        count, (width, height) = len(self._names), self.size
        self.enlarged &= count > 0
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
        show(self._grid, count > 0 and not self.enlarged)
        show(self._empty, count == 0)
        show(self._summary, not self.enlarged)
        show(self.closeup, self.enlarged)

    def _chart(self, slot: int) -> Chart | None:
        if self._first + slot >= len(self._names):
            return None
        name = self._names[self._first + slot]
        chart = build_chart(self.session, self.options, name, [name])
        chart.frame = "bold accent" if name == self.selected else "frame"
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
        left = [gap(), Span(place, "muted")]
        if self.query_text:
            left += [Span(" matching ", "muted"), Span(self.query_text, "accent")]
        drawn = f"by {self.options.axis}, smoothing {self.options.smoothing} "
        return [spread(left, [Span(drawn, "muted")], width)]

    def _select(self, offset: int) -> None:
        if self._names:
            self.selected = self._names[min(max(self._index + offset, 0), len(self._names) - 1)]
            self.changed()

    def action_show(self, name: str) -> None:
        self.query_text, self.selected, self.enlarged = "", name, True
        self.changed()

    def action_enlarge(self) -> None:
        self.enlarged = not self.enlarged

    def action_move(self, rows: int) -> None:
        self._select(rows if self.enlarged else rows * self._across)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self._down)

    def action_jump(self, direction: int) -> None:
        if self.enlarged:
            self.closeup.move_cursor(direction * self.size.width)
        else:
            self._select(direction * len(self._names))

    def action_across(self, offset: int) -> None:
        if self.enlarged:
            self.closeup.move_cursor(offset)
        else:
            self._select(offset)

    def action_zoom(self, factor: float) -> None:
        self.enlarged = True
        self.closeup.zoom(factor)

    def action_pan(self, share: float) -> None:
        if self.enlarged:
            self.closeup.pan(share)

    def action_whole(self) -> None:
        self.closeup.reset()

    def on_chart_panel_clicked(self, message: ChartPanel.Clicked) -> None:
        """The first click selects, and the second enlarges."""
        if message.panel in self._cells and message.panel.drawing.lines:
            offset = self._first + self._cells.index(message.panel) - self._index
            self.enlarged = offset == 0
            self._select(offset)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)
