"""What all views have in common, and the pacing that keeps charts cheap."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence

from textual import events, getters
from textual.dom import DOMNode
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tui_trainer.dashboard.chart.curves import AXES, SMOOTHING, is_log
from tui_trainer.dashboard.chart.draw import Chart, Drawing, Ink, draw_chart
from tui_trainer.dashboard.data.summary import SampleRound
from tui_trainer.dashboard.dialogs import Filter
from tui_trainer.dashboard.lines import Line, key_hint, muted
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.shortcuts import Shortcut, neighbour
from tui_trainer.dashboard.widgets import Panel, Table

_CHART_SECONDS = 1.25  # with a tick each half second, a live chart is redrawn on every third
_BUDGET_SECONDS = 0.015  # of drawing at a stretch, after which keys and the engine get their turn


def ink_of(widget: Widget) -> Ink:
    return "ascii" if widget.app.has_class("-ascii") else "plain" if widget.app.no_color else "colour"


class ChartPanel(Panel):
    """Its view redraws it only when its numbers or its look have changed."""

    drawing = Drawing([])
    look: Hashable = None  # what it was last drawn with, and for which numbers
    drawn_for: Hashable = None
    drawn_at = 0.0

    def __init__(self, source: Callable[[], Chart | None], *, id: str | None = None) -> None:
        super().__init__(self._draw, id=id)
        self._source = source

    def _draw(self, width: int, height: int) -> list[Line]:
        chart = self._source()
        self.drawing = Drawing([]) if chart is None else draw_chart(chart, width, height, ink_of(self))
        return self.drawing.lines

    def on_resize(self, event: events.Resize) -> None:
        """Its view draws it, within a budget: a whole grid at once would hold up the keys."""
        event.prevent_default()
        self.post_message(Panel.Stale())


class View(Widget, inherit_css=False):
    """`views/NAME.py` has the class `NameView`. Its `action_` methods are those of the scope NAME."""

    SHARED_SCOPES: tuple[str, ...] = ()
    table = getters.query_one(Table)
    query_text = ""
    drawing = True  # while charts wait for their turn to show a change
    _edits = 0

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def render_lines(self, crop: Region) -> list[Strip]:
        """Between its parts the screen shows."""
        return []

    def scopes(self) -> dict[str, DOMNode]:
        own = (self.__module__.rpartition(".")[2], *self.SHARED_SCOPES)
        return dict.fromkeys(own, self) | {"list": next(iter(self.walk_children(Table)), self)}

    def hints(self) -> list[Shortcut]:
        """For the footer."""
        return self.session.offered(*self.scopes())

    def back(self) -> bool:
        """Undo one level of looking closer. False if there is none."""
        text, self.query_text = self.query_text, ""
        return bool(text)

    async def action_filter(self) -> None:
        self._filter(await Filter(self.query_text, self._filter).ask() or "")

    def _filter(self, text: str) -> None:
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
    """Has the keys that change how all charts are drawn."""

    SHARED_SCOPES = ("chart",)
    metric = "loss"  # the one that the log scale is switched for

    def action_log_scale(self) -> None:
        log = self.session.options.log[self.metric] = not is_log(self.session, self.metric)
        self.session.notices.tell(f"{self.metric} on a {'log' if log else 'linear'} scale", seconds=2)

    def action_smooth(self) -> None:
        options = self.session.options
        options.smoothing = neighbour(list(SMOOTHING), options.smoothing)
        self.session.notices.tell(f"smoothing: {options.smoothing}", seconds=2)

    def action_axis(self) -> None:
        options = self.session.options
        axes = [axis for axis in AXES if axis != "epoch" or self.session.has_epochs]
        options.axis = neighbour(axes, options.axis)
        self.session.notices.tell(f"x axis: {options.axis}", seconds=2)


class Cursor:
    """A place among the rounds of samples or of an image. It follows the newest until it is moved."""

    step: int | None = None

    def index(self, rounds: Sequence[SampleRound]) -> int:
        if self.step is None:
            return len(rounds) - 1
        return max(bisect_right(rounds, self.step, key=lambda one: one.step) - 1, 0)

    def move(self, rounds: Sequence[SampleRound], offset: int) -> None:
        index = max(self.index(rounds) + offset, 0)
        self.step = rounds[index].step if index < len(rounds) - 1 else None

    def caption(self, rounds: Sequence[SampleRound]) -> Line:
        place = muted(f"{self.index(rounds) + 1:,} of {len(rounds):,}")
        return [place] if self.step is None else [place, muted(", "), *key_hint("0", "follows again")]


def show(widget: Widget, visible: bool) -> None:
    """Setting `display` lays out and repaints the screen even when nothing changes."""
    if widget.display != visible:
        widget.display = visible


def set_height(widget: Widget, rows: int) -> None:
    show(widget, rows > 0)
    if widget.styles.height is None or widget.styles.height.cells != rows:
        widget.styles.height = rows
