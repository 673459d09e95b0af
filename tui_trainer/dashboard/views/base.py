"""What all views have in common, and the pacing that keeps charts cheap."""

import math
import time
from collections.abc import Hashable
from typing import ClassVar

from textual.widget import Widget

from tui_trainer.dashboard.actions import Action, actions_in
from tui_trainer.dashboard.chart import plot
from tui_trainer.dashboard.chart.curves import AXES, SMOOTHING, Look
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets.chart import ChartPanel
from tui_trainer.dashboard.widgets.panel import Panel

_CHART_SECONDS = 1.25  # with a tick each half second, a live chart is redrawn on every third
_BUDGET_SECONDS = 0.025  # of drawing at a stretch, after which keys and the engine get their turn


class View(Widget, can_focus=True, inherit_bindings=False):
    SCOPES: ClassVar[tuple[str, ...]] = ()

    def __init__(self, session: Session, look: Look) -> None:
        super().__init__()
        self.session, self.look = session, look
        self.query_text = ""
        self.drawing = True  # while charts wait for their turn to show a change
        self._edits = 0

    def hints(self) -> list[Action]:
        return [action for action in actions_in(*self.SCOPES) if self.session.steerable or not action.steers]

    def back(self) -> bool:
        """Undo one level of looking closer. False if there is none."""
        if not self.query_text:
            return False
        self.filter("")
        return True

    def filter(self, text: str) -> None:
        self.query_text = text
        self.changed()

    def work(self, deadline: float) -> bool:
        """Read what only this view needs. True if there is more to read."""
        return False

    def prepare(self) -> None:
        """Before drawing: show or hide parts, to suit the size and what the run has."""

    def changed(self) -> None:
        """After a key: everything is out of date, and is redrawn as soon as may be."""
        self._edits += 1
        self._draw_soon()

    def on_chart_panel_resized(self) -> None:
        if not self.drawing:
            self._draw_soon()

    def _draw_soon(self) -> None:
        self.drawing = True
        if self.is_attached:
            self.screen.call_next(self.screen.run_action, "answer_key")

    def redraw(self) -> None:
        self.prepare()
        panels = [panel for panel in self.walk_children(Panel) if panel.size.width]
        for panel in panels:
            if not isinstance(panel, ChartPanel):
                panel.redraw()
        self.drawing = self._redraw_charts([panel for panel in panels if isinstance(panel, ChartPanel)])

    def _redraw_charts(self, charts: list[ChartPanel]) -> bool:
        """True if some had to wait for want of time."""
        session, now = self.session, time.monotonic()
        numbers = (session.status.live, *(history.revision for history in session.histories))
        look = (self._edits, plot.loaded.is_set(), session.folder, *(h.caught_up for h in session.histories))
        state: Hashable = (look, numbers)
        urgent = [chart for chart in charts if chart.look != (look, chart.size)]
        due = [
            chart for chart in charts if chart.drawn_for != state and now - chart.drawn_at > _CHART_SECONDS
        ]
        due = sorted(due, key=lambda chart: chart.drawn_at)[: math.ceil(len(charts) / 3)]
        for chart in urgent or due:
            if urgent and time.monotonic() - now > _BUDGET_SECONDS:
                return True
            chart.redraw()
            chart.look, chart.drawn_for, chart.drawn_at = (look, chart.size), state, now
        return False

    def on_resize(self) -> None:
        self.prepare()


class ChartView(View):
    """Has the actions of the scope `chart`."""

    def metric(self) -> str:
        """The one that the log scale is switched for."""
        raise NotImplementedError

    def action_log_scale(self) -> None:
        metric = self.metric()
        self.look.log[metric] = not self.look.is_log(metric, self.session.history)
        self._tell(f"{metric} on a {'log' if self.look.log[metric] else 'linear'} scale")

    def action_smooth(self) -> None:
        levels = list(SMOOTHING)
        self.look.smoothing = levels[(levels.index(self.look.smoothing) + 1) % len(levels)]
        self._tell(f"smoothing: {self.look.smoothing}")

    def action_axis(self) -> None:
        self.look.axis = AXES[(AXES.index(self.look.axis) + 1) % len(AXES)]
        self._tell(f"x axis: {self.look.axis}")

    def _tell(self, text: str) -> None:
        self.session.notices.tell(text, seconds=2)
        self.changed()


def show(widget: Widget, visible: bool) -> None:
    """Setting `display` lays out and repaints the screen even when nothing changes."""
    if widget.display != visible:
        widget.display = visible


def set_height(widget: Widget, rows: int) -> None:
    show(widget, rows > 0)
    if widget.styles.height is None or widget.styles.height.cells != rows:
        widget.styles.height = rows
