"""What all views have in common, and the pacing that keeps charts cheap."""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.dom import DOMNode
from textual.message import Message
from textual.widget import Widget

from tui_trainer.dashboard.actions import Action, actions_in
from tui_trainer.dashboard.chart.curves import AXES, SMOOTHING, ChartOptions
from tui_trainer.dashboard.chart.draw import Chart, Drawing, Ink, draw_chart
from tui_trainer.dashboard.lines import Line
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets.panel import Panel

_CHART_SECONDS = 1.25  # with a tick each half second, a live chart is redrawn on every third
_BUDGET_SECONDS = 0.025  # of drawing at a stretch, after which keys and the engine get their turn


class ChartPanel(Panel):
    """Its view redraws it only when its numbers or its look have changed."""

    @dataclass
    class Clicked(Message):
        panel: "ChartPanel"

    def __init__(self, source: Callable[[], Chart | None], *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.drawing = Drawing([])
        self.look: Hashable = None  # what it was last drawn with, and for which numbers
        self.drawn_for: Hashable = None
        self.drawn_at = 0.0
        self._source = source

    def draw(self, width: int, height: int) -> list[Line]:
        chart = self._source()
        self.drawing = Drawing([]) if chart is None else draw_chart(chart, width, height, self._ink())
        return self.drawing.lines

    def on_resize(self, event: events.Resize) -> None:  # type: ignore[override]
        """Its view draws it, within a budget: a whole grid at once would hold up the keys."""
        event.prevent_default()
        self.post_message(Panel.Stale())

    def on_click(self, event: events.Click) -> None:
        self.post_message(self.Clicked(self))

    def _ink(self) -> Ink:
        return "ascii" if self.app.has_class("-ascii") else "plain" if self.app.no_color else "colour"


class View(Widget):
    """`views/NAME.py` has the class `NameView`. Its `action_` methods are those of the scope NAME.

    The scope `list` goes to its attribute `table`, if it has one.
    """

    SHARED_SCOPES: ClassVar[tuple[str, ...]] = ()

    def __init__(self, session: Session, options: ChartOptions | None) -> None:
        super().__init__()
        self.session, self.options = session, options or ChartOptions()
        self.query_text = ""
        self.drawing = True  # while charts wait for their turn to show a change
        self._edits = 0

    def scopes(self) -> dict[str, DOMNode]:
        own = (self.__module__.rpartition(".")[2], *self.SHARED_SCOPES)
        return dict.fromkeys(own, self) | {"list": getattr(self, "table", self)}

    def hints(self) -> list[Action]:
        """For the footer."""
        return self.session.offered(actions_in(*self.scopes()))

    def back(self) -> bool:
        """Undo one level of looking closer. False if there is none."""
        text, self.query_text = self.query_text, ""
        return bool(text)

    def filter(self, text: str) -> None:
        if text != self.query_text:
            self.query_text = text
            self.changed()

    def work(self, deadline: float) -> bool:
        """Read what only this view needs. True if there is more to read."""
        return False

    def prepare(self) -> None:
        """Before drawing: show or hide parts, to suit the size and what the run has."""

    def changed(self) -> None:
        """After a key or a click: everything is out of date, and is redrawn as soon as may be."""
        self._edits += 1
        self.drawing = True
        self.post_message(Panel.Stale())

    def redraw(self) -> None:
        self.prepare()
        panels = [panel for panel in self.walk_children(Panel) if panel.size.width]
        for panel in panels:
            if not isinstance(panel, ChartPanel):
                panel.redraw()
        self.drawing = self._redraw_charts([panel for panel in panels if isinstance(panel, ChartPanel)])

    def _redraw_charts(self, charts: list[ChartPanel]) -> bool:
        """A new look is urgent, while new numbers take turns. True if some had to wait for want of time."""
        session, now = self.session, time.monotonic()
        numbers = (session.status.live, *(history.revision for history in session.histories))
        look = (self._edits, session.folder, *(h.caught_up for h in session.histories))
        urgent = [chart for chart in charts if chart.look != (look, chart.size)]
        due = [one for one in charts if one.drawn_for != numbers and now - one.drawn_at > _CHART_SECONDS]
        due = sorted(due, key=lambda chart: chart.drawn_at)[: math.ceil(len(charts) / 3)]
        for chart in urgent or due:
            if urgent and time.monotonic() - now > _BUDGET_SECONDS:
                return True
            chart.redraw()
            chart.look, chart.drawn_for, chart.drawn_at = (look, chart.size), numbers, now
        return False

    def on_resize(self) -> None:
        self.prepare()


class ChartView(View):
    SHARED_SCOPES = ("chart",)

    def metric(self) -> str:
        """The one that the log scale is switched for."""
        raise NotImplementedError

    def action_log_scale(self) -> None:
        metric = self.metric()
        self.options.log[metric] = not self.options.is_log(metric, self.session.history)
        self._tell(f"{metric} on a {'log' if self.options.log[metric] else 'linear'} scale")

    def action_smooth(self) -> None:
        levels = list(SMOOTHING)
        self.options.smoothing = levels[(levels.index(self.options.smoothing) + 1) % len(levels)]
        self._tell(f"smoothing: {self.options.smoothing}")

    def action_axis(self) -> None:
        self.options.axis = AXES[(AXES.index(self.options.axis) + 1) % len(AXES)]
        self._tell(f"x axis: {self.options.axis}")

    def _tell(self, text: str) -> None:
        self.session.notices.tell(text, seconds=2)


def show(widget: Widget, visible: bool) -> None:
    """Setting `display` lays out and repaints the screen even when nothing changes."""
    if widget.display != visible:
        widget.display = visible


def set_height(widget: Widget, rows: int) -> None:
    show(widget, rows > 0)
    if widget.styles.height is None or widget.styles.height.cells != rows:
        widget.styles.height = rows
