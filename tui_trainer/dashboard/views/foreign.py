"""The views that differ for a TensorBoard folder, which has scalars under any names and nothing else."""

import time

from textual.app import ComposeResult
from textual.containers import Container
from textual.dom import DOMNode

from tui_trainer.dashboard.chart.curves import build_chart
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.lines import Span, age, muted, note, tail
from tui_trainer.dashboard.views.base import ChartPanel, View, show
from tui_trainer.dashboard.views.overview import OverviewView
from tui_trainer.dashboard.widgets import Column, Panel, Row, Rows, Table
from tui_trainer.run.names import in_our_words, in_reading_order, metric_of
from tui_trainer.run.text import number

_PANELS = ("loss", "main", "side")
_MOST_CURVES = 4
_SAME_SCALE = 3  # a tag that ends at under a third of another's steps counts something else, such as epochs


class ForeignOverview(OverviewView):
    """The three most telling charts, and the latest value of each tag."""

    def compose(self) -> ComposeResult:
        self._tags: list[str] = []
        self._groups: dict[str, list[str]] = {}  # the tags in each chart
        with Container(id="curves"):
            yield from (self._panel("loss"), self._panel("main"))
        with Container(id="lower"):
            yield from (Table(self._latest), self._panel("side"))

    def scopes(self) -> dict[str, DOMNode]:
        return {"overview": self, "chart": self, "list": self.table}

    def prepare(self) -> None:
        self._tags = in_reading_order(self.session.history.series, meaning=in_our_words)
        groups, rest = {}, list(self._tags)
        for panel in _PANELS:
            groups[panel] = [tag for tag in rest if self._go_together(rest[0], tag)][:_MOST_CURVES]
            rest = [tag for tag in rest if tag not in groups[panel]]
            show(self.query_one(f"#{panel}"), panel == "loss" or bool(groups[panel]))
        if groups != self._groups:
            self._groups = groups
            self._edits += 1

    def _go_together(self, first: str, tag: str) -> bool:
        if _metric(first) != _metric(tag):
            return False
        fewer, more = sorted(self.session.history.end_of(one) + 1 for one in (first, tag))
        return more <= _SAME_SCALE * fewer

    def _panel(self, panel: str) -> ChartPanel:
        def chart() -> Chart:
            tags = self._names_in(panel)
            metrics = [_metric(group[0]) for group in self._groups.values() if group]
            title = tags[0] if tags else "scalars"
            if len(tags) > 1 and metrics.count(_metric(title)) == 1:
                title = _metric(title)
            return build_chart(self.session, title, *tags)

        return ChartPanel(chart, id=panel)

    def _names_in(self, panel: str) -> list[str]:
        return self._groups.get(panel, [])

    def _latest(self, width: int) -> Rows:
        history, status = self.session.history, self.session.status

        def cells(tag: str) -> Row:
            value = Span(number(status.metrics.get(tag)), "bold")
            return [tail(tag, width - 24), value, muted(f"{history.end_of(tag):,}")]

        columns = [Column("tag", least=10), Column("value", True), Column("step", True, 1)]
        caption = muted(f"written {age(time.time() - status.updated)}" if history.caught_up else "reading …")
        return Rows("latest values", columns, self._tags, cells, "no scalars yet", caption)


def _metric(tag: str) -> str:
    return metric_of(in_our_words(tag))


class EmptyView(View):
    def compose(self) -> ComposeResult:
        yield Panel(
            lambda width, height: note("only scalars are read from TensorBoard's files", width, height)
        )

    def scopes(self) -> dict[str, DOMNode]:
        return {}


def foreign_view(name: str) -> type[View] | None:
    """None where the usual one does."""
    return {"overview": ForeignOverview, "charts": None, "compare": None}.get(name, EmptyView)
