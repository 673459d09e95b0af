"""A chart for every scalar, in a grid that a filter narrows, or enlarged with zoom, pan and a cursor."""

import math
from functools import partial

from textual import events
from textual.app import ComposeResult
from textual.containers import Container
from textual.dom import DOMNode

from tui_trainer.dashboard.chart.curves import XAxis, build_chart, whole_range
from tui_trainer.dashboard.chart.draw import MARKS, Chart
from tui_trainer.dashboard.data.detail import Detail, nearest_value
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.lines import Line, Span, first_fitting, gap, joined, muted, note, spread
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.shortcuts import Shortcut, relabelled
from tui_trainer.dashboard.theme import overlay_role
from tui_trainer.dashboard.views.base import ChartPanel, ChartView, set_height, show
from tui_trainer.dashboard.widgets import Panel
from tui_trainer.run.names import in_reading_order, metric_of
from tui_trainer.run.text import duration, plural

_MOST_ACROSS = _MOST_DOWN = 3
_LEAST_WIDTH, _LEAST_HEIGHT = 38, 9
_FEWEST_STEPS = 8
_ENOUGH_BUCKETS = 400  # in sight, for the summary to do


class ChartsView(ChartView):
    _across = _down = 1
    _first = 0

    def compose(self) -> ComposeResult:
        self._names: list[str] = []
        self._cells = [ChartPanel(partial(self._chart, slot)) for slot in range(_MOST_ACROSS * _MOST_DOWN)]
        self._grid = Container(*self._cells, id="grid")
        self._empty = Panel(self._nothing)
        self._summary = Panel(self._summary_lines)
        self.closeup = EnlargedChart(self.session)
        yield from (self._grid, self._empty, self.closeup, self._summary)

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
        names = in_reading_order(found, self.session.status.monitor, self.session.history.meaning)
        if names != self._names:
            self._names = names
            self._edits += 1
        self._select(0)
        count, (width, height) = len(self._names), self.size
        self.closeup.is_open &= count > 0
        self._across = max(min(width // _LEAST_WIDTH, _MOST_ACROSS, 2 if count == 4 else count), 1)
        row, rows = self._index // self._across, math.ceil(count / self._across)
        self._down = max(min((height - 1) // _LEAST_HEIGHT, _MOST_DOWN, rows), 1)
        top = max(min(self._first // self._across, row, rows - self._down), row - self._down + 1, 0)
        self._first = top * self._across
        styles = self._grid.styles
        if (styles.grid_size_columns, styles.grid_size_rows) != (self._across, self._down):
            styles.grid_size_columns, styles.grid_size_rows = self._across, self._down
        for slot, cell in enumerate(self._cells):
            show(cell, slot < self._across * self._down)
        show(self._grid, count > 0 and not self.closeup.is_open)
        show(self._empty, count == 0)
        show(self.closeup, self.closeup.is_open)
        set_height(self._summary, 2 if self.closeup.is_open else 1)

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

    def _summary_lines(self, width: int, height: int) -> list[Line]:
        if self.closeup.is_open:
            return self.closeup.readout(width)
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
            self.metric = metric_of(self.session.history.meaning(self.closeup.scalar))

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


class EnlargedChart(ChartPanel):
    """Has the keys of the scope `enlarged`. The window and the cursor are in steps, whatever the x axis."""

    scalar = ""  # the name that is selected, also in the grid
    is_open = False
    window: tuple[int, int] | None = None
    cursor: int | None = None
    _pointer = 0  # the column where a drag has got to

    def __init__(self, session: Session) -> None:
        super().__init__(self._chart)
        self._session = session
        self._details: dict[History, Detail] = {}
        self._reading: tuple[object, Line] = (None, [])

    def action_whole(self) -> None:
        self.window = self.cursor = None

    def action_zoom(self, factor: float) -> None:
        self.is_open = True
        first, last = self.window or self._whole()
        centre = min(self._session.history.end_of(self.scalar), last) if self.cursor is None else self.cursor
        span = max((last - first) * factor, _FEWEST_STEPS)
        self._set_window(centre - (centre - first) / (last - first) * span, span)

    def action_pan(self, share: float) -> None:
        first, last = self.window or self._whole()
        steps = math.copysign(math.ceil(abs(share) * (last - first)), share)
        if self.is_open:
            self._set_window(first + steps, last - first)

    def move_cursor(self, columns: int) -> None:
        first, last = self.window or self._whole()
        if self.cursor is None:
            self.cursor = min(last, self._end()) if columns >= -1 else first
        else:
            wanted = self.cursor + columns * max(round((last - first) / self.drawing.width), 1)
            if abs(columns) == 1 and not first <= wanted <= last:
                self.action_pan(columns / 4)
                first, last = self.window or self._whole()
            self.cursor = min(max(wanted, first), last, self._end())

    def _set_window(self, first: float, span: float) -> None:
        end = self._whole()[1]
        start, width = round(min(max(first, 0), end - span)), round(span)
        self.window = None if width >= end else (start, start + width)
        if self.cursor is not None and self.window:
            self.cursor = min(max(self.cursor, start), start + width)

    def _x_axis(self, history: History | None = None) -> XAxis:
        return XAxis(history or self._session.history, self._session.options.axis)

    def _end(self) -> int:
        return max(one.end_of(self._name_in(one)) for one in self._session.histories)

    def _whole(self) -> tuple[int, int]:
        _, end = whole_range(self._session, self._session.options.axis, self.scalar)
        return 0, max(self._x_axis().step_at(end), 1)

    def _name_in(self, history: History) -> str:
        return history.own_name(self.scalar) or self.scalar

    def _outdated(self) -> None:
        self.look = None
        self.post_message(self.Stale())

    def work(self, deadline: float) -> bool:
        """Read the window from the journals, where it is too narrow for their summaries."""
        edges = [self._x_axis().at(step) for step in self.window or ()]
        details = {}
        for history in self._session.histories if edges else ():
            first, last = map(self._x_axis(history).step_at, edges)
            series = history.series.get(name := self._name_in(history))
            if series is not None and series.stride > 1 and (last - first) / series.stride < _ENOUGH_BUCKETS:
                margin = series.stride if name in history.evaluated else 1
                fresh = Detail(history, name, first - margin, last + margin)
                old = self._details.get(history)
                details[history] = old if old and old.stretch == fresh.stretch else fresh
        self._details = details
        for detail in details.values():
            if detail.read(deadline):
                self._outdated()
        return not all(detail.complete for detail in details.values())

    def _chart(self) -> Chart:
        name, x_axis = self.scalar, self._x_axis()
        read = {
            history: detail.series.buckets
            for history, detail in self._details.items()
            if detail.complete and detail.stretch[0] == self._name_in(history) and detail.series.buckets.size
        }
        chart = build_chart(self._session, name, name, detail=read)
        if self.window and (edges := (x_axis.at(self.window[0]), x_axis.at(self.window[1])))[0] < edges[1]:
            chart.x_range = edges
        chart.cursor = None if self.cursor is None else x_axis.at(self.cursor)
        return chart

    def readout(self, width: int) -> list[Line]:
        """The values at the cursor, which are read again only when they may have changed, and a legend."""
        reached = [(one, one.line, min(one.last_step, self.cursor or 0)) for one in self._session.histories]
        if self._reading[0] != (key := (self.scalar, self.cursor, self._session.options.axis, reached)):
            self._reading = (key, self._read_values(self.cursor))
        named = ([mark, muted(f" {kind.replace('nan', 'NaN')}")] for kind, mark in MARKS.items())
        marks = [gap(), *joined(named, gap(2))]
        beyond = [gap(2), Span("▲", "curve0"), muted(" off the scale")]
        return [self._reading[1], first_fitting([marks + beyond, marks], width)]

    def _read_values(self, cursor: int | None) -> Line:
        if cursor is None:
            return [muted(" ← → or a click reads exact values; ↑ ↓ other charts")]
        session, history = self._session, self._session.history
        step, value = nearest_value(history, self.scalar, cursor) or (cursor, None)
        epoch, seconds = (XAxis(history, axis).at(step) for axis in ("epoch", "time"))
        parts = [
            [muted("step "), Span(f"{step:,}", "bold")],
            [muted("value "), Span("-" if value is None else repr(value), "bold accent")],
        ]
        x = self._x_axis().at(cursor)
        for index, overlay in enumerate(session.overlays):
            at = self._x_axis(overlay.history).step_at(x)
            if found := nearest_value(overlay.history, self._name_in(overlay.history), at):
                where = muted(f" at {found[0]:,}" if found[0] != step else "")
                parts.append([Span(f"{overlay.label} {found[1]:.7g}", overlay_role(index)), where])
        within = f"epoch {max(math.ceil(epoch - 1e-9), 1):,}, " if session.has_epochs else ""
        parts.append([muted(f"{within}{duration(seconds)} in")])
        return [gap(), *joined(parts, gap(3))]

    def on_mouse_down(self, event: events.MouseEvent) -> None:
        x_axis, self._pointer = self._x_axis(), event.x
        first, last = map(x_axis.at, self.window or self._whole())
        share = min(max((event.x - self.drawing.left + 0.5) / self.drawing.width, 0), 1)
        self.cursor = min(x_axis.step_at(first + share * (last - first)), self._end())
        self._outdated()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if event.button and event.x != self._pointer:
            self.action_pan((self._pointer - event.x) / self.drawing.width)
            self._pointer = event.x
            self._outdated()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._zoom_at(event, 0.5)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._zoom_at(event, 2)

    def _zoom_at(self, event: events.MouseEvent, factor: float) -> None:
        event.stop()
        self.on_mouse_down(event)
        self.action_zoom(factor)
