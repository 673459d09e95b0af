"""A panel that holds one chart, and redraws it only when its numbers or its look have changed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from textual import events
from textual.message import Message

from tui_trainer.dashboard.chart.draw import Chart, Drawing, Ink, draw_chart
from tui_trainer.dashboard.lines import Line
from tui_trainer.dashboard.widgets.panel import Panel


class ChartPanel(Panel):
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
