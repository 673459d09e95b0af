"""One chart at full size, with zoom, pan, and a cursor that reads the journal's exact values."""

import math
from collections.abc import Callable

from textual import events
from textual.app import ComposeResult
from textual.widget import Widget

from tui_trainer.dashboard.chart.curves import XAxis, build_chart, whole_range
from tui_trainer.dashboard.chart.draw import MARKS, Chart
from tui_trainer.dashboard.data.history import Detail, History, nearest_value
from tui_trainer.dashboard.lines import Line, Span, first_fitting, gap, joined, muted
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.theme import overlay_role
from tui_trainer.dashboard.views.base import ChartPanel
from tui_trainer.dashboard.widgets import Panel
from tui_trainer.run.text import duration

_FEWEST_STEPS = 8
_ENOUGH_BUCKETS = 400  # in sight, for the summary to do


class EnlargedChart(Widget):
    """Has the keys of the scope `enlarged`. The window and the cursor are in steps, whatever the x axis."""

    scalar = ""  # the name that is selected, also in the grid
    is_open = False
    window: tuple[int, int] | None = None
    cursor: int | None = None
    _dragged_from: int | None = None

    def __init__(self, session: Session, changed: Callable[[], None]) -> None:
        super().__init__()
        self._session, self._options, self._changed = session, session.options, changed
        self._details: dict[History, Detail] = {}
        self._readings: tuple[object, Line] = (None, [])
        self._panel = ChartPanel(self._chart)

    def compose(self) -> ComposeResult:
        yield self._panel
        yield Panel(lambda width, _: [self._reading(), self._legend(width)], id="readout")

    def action_whole(self) -> None:
        self.window = self.cursor = None

    def action_zoom(self, factor: float) -> None:
        self.is_open = True
        first, last = self._steps_in_sight()
        centre = min(self._session.history.last_step, last) if self.cursor is None else self.cursor
        span = max((last - first) * factor, _FEWEST_STEPS)
        self._set_window(centre - (centre - first) / (last - first) * span, span)

    def action_pan(self, share: float) -> None:
        first, last = self._steps_in_sight()
        steps = math.copysign(math.ceil(abs(share) * (last - first)), share)
        if self.is_open:
            self._set_window(first + steps, last - first)

    def move_cursor(self, columns: int) -> None:
        first, last = self._steps_in_sight()
        if self.cursor is None:
            self.cursor = min(last, self._end()) if columns >= -1 else first
        else:
            wanted = self.cursor + columns * max(round((last - first) / self._panel.drawing.width), 1)
            if abs(columns) == 1 and not first <= wanted <= last:
                self.action_pan(columns / 4)
                first, last = self._steps_in_sight()
            self.cursor = min(max(wanted, first), last, self._end())

    def _set_window(self, first: float, span: float) -> None:
        end = self._whole()[1]
        start, width = round(min(max(first, 0), end - span)), round(span)
        self.window = None if width >= end else (start, start + width)
        if self.cursor is not None and self.window:
            self.cursor = min(max(self.cursor, start), start + width)

    def _x_axis(self) -> XAxis:
        return XAxis(self._session.history, self._options.axis)

    def _end(self) -> int:
        return max(history.last_step for history in self._session.histories)

    def _whole(self) -> tuple[int, int]:
        return 0, max(self._x_axis().step_at(whole_range(self._session, self._options.axis)[1]), 1)

    def _steps_in_sight(self) -> tuple[int, int]:
        return self.window or self._whole()

    def work(self, deadline: float) -> bool:
        """Read the window from the journals, where it is too narrow for their summaries."""
        edges = [self._x_axis().at(step) for step in self.window or ()]
        details = {}
        for history in self._session.histories if edges else ():
            first, last = map(XAxis(history, self._options.axis).step_at, edges)
            series = history.series.get(self.scalar)
            if series is not None and series.stride > 1 and (last - first) / series.stride < _ENOUGH_BUCKETS:
                margin = series.stride if self.scalar in history.evaluated else 1
                fresh = Detail(history, self.scalar, first - margin, last + margin)
                old = self._details.get(history)
                details[history] = old if old and old.stretch == fresh.stretch else fresh
        self._details = details
        for detail in details.values():
            was_complete = detail.complete
            detail.read(deadline)
            if detail.complete and not was_complete:
                self._changed()
        return not all(detail.complete for detail in details.values())

    def _chart(self) -> Chart:
        name, x_axis = self.scalar, self._x_axis()
        read = {
            history: detail.series.buckets
            for history, detail in self._details.items()
            if detail.complete and detail.stretch[0] == name and detail.series.buckets.size
        }
        chart = build_chart(self._session, name, name, detail=read)
        if self.window and (edges := (x_axis.at(self.window[0]), x_axis.at(self.window[1])))[0] < edges[1]:
            chart.x_range = edges
        chart.cursor = None if self.cursor is None else x_axis.at(self.cursor)
        return chart

    def _reading(self) -> Line:
        session = self._session
        if self.cursor is None:
            return [muted(" ← → or a click reads exact values; ↑ ↓ other charts")]
        reached = [(one, one.line, min(one.last_step, self.cursor)) for one in session.histories]
        if self._readings[0] != (key := (self.scalar, self.cursor, self._options.axis, reached)):
            self._readings = (key, self._read_values(self.cursor))
        return self._readings[1]

    def _read_values(self, cursor: int) -> Line:
        session, history = self._session, self._session.history
        step, value = nearest_value(history, self.scalar, cursor) or (cursor, None)
        epoch, seconds = (XAxis(history, axis).at(step) for axis in ("epoch", "time"))
        parts = [
            [muted("step "), Span(f"{step:,}", "bold")],
            [muted("value "), Span("-" if value is None else repr(value), "bold accent")],
        ]
        x = self._x_axis().at(cursor)
        for index, overlay in enumerate(session.overlays):
            at = XAxis(overlay.history, self._options.axis).step_at(x)
            if found := nearest_value(overlay.history, self.scalar, at):
                where = muted(f" at {found[0]:,}" if found[0] != step else "")
                parts.append([Span(f"{overlay.label} {found[1]:.7g}", overlay_role(index)), where])
        parts.append([muted(f"epoch {max(math.ceil(epoch - 1e-9), 1):,}, {duration(seconds)} in")])
        return [gap(), *joined(parts, gap(3))]

    def _legend(self, width: int) -> Line:
        named = ([mark, muted(f" {kind.replace('nan', 'NaN')}")] for kind, mark in MARKS.items())
        marks = [gap(), *joined(named, gap(2))]
        return first_fitting([[*marks, gap(2), Span("▲", "curve0"), muted(" off the scale")], marks], width)

    def _point_at(self, event: events.MouseEvent) -> None:
        drawing, x_axis = self._panel.drawing, self._x_axis()
        first, last = map(x_axis.at, self._steps_in_sight())
        share = min(max((event.screen_x - self.region.x - drawing.left + 0.5) / drawing.width, 0), 1)
        self.cursor = min(x_axis.step_at(first + share * (last - first)), self._end())

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._dragged_from = event.screen_x
        self._point_at(event)
        self._changed()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if event.button and self._dragged_from not in (None, event.screen_x):
            self.action_pan(((self._dragged_from or 0) - event.screen_x) / self._panel.drawing.width)
            self._dragged_from = event.screen_x
            self._changed()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._zoom_at(event, 0.5)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._zoom_at(event, 2)

    def _zoom_at(self, event: events.MouseEvent, factor: float) -> None:
        event.stop()
        self._point_at(event)
        self.action_zoom(factor)
        self._changed()
