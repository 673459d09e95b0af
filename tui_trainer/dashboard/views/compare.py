"""Runs side by side: one metric's curves, their best values, and the config keys in which they differ."""

import numpy as np
from textual.app import ComposeResult

from tui_trainer.dashboard.actions import Action, actions_in, relabelled
from tui_trainer.dashboard.chart.curves import build_chart, spell
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.data.facts import in_reading_order, metric_of
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import HIGH, LOW
from tui_trainer.dashboard.lines import Line, Span, as_yaml, key_hint, tail
from tui_trainer.dashboard.theme import overlay_role
from tui_trainer.dashboard.views.base import ChartPanel, ChartView, set_height
from tui_trainer.dashboard.widgets.bars import STATE_ROLES
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.run.events import Plan
from tui_trainer.run.folder import differing_keys

_MOST_METRICS = 40


class CompareView(ChartView):
    _chosen = ""

    def compose(self) -> ComposeResult:
        self.table = Table(self._rows)
        self._entries: list[list[Line]] = []
        yield ChartPanel(self._chart)
        yield self.table

    def hints(self) -> list[Action]:
        overlay = [action for action in actions_in("run") if action.call == "compare"]
        return relabelled(overlay, {"c": "add or remove a run"}) + super().hints()

    def metric(self) -> str:
        return metric_of(self._name_shown())

    def _name_shown(self) -> str:
        names = in_reading_order(self.session.names)
        choices = (self._chosen, self.session.status.monitor or "", *names)
        return next((name for name in choices if name in names), "")

    def action_metric(self, offset: int) -> None:
        if names := in_reading_order(self.session.names):
            self._chosen = names[(names.index(self._name_shown()) + offset) % len(names)]

    def _chart(self) -> Chart:
        name = self._name_shown()
        return build_chart(self.session, self.options, name, [name])

    def prepare(self) -> None:
        for overlay in self.session.overlays:
            overlay.poll()
        self._entries = self._tabulate()
        set_height(self.table, min(len(self._entries) + 3, max(self.size.height // 2, 5)))

    def _tabulate(self) -> list[list[Line]]:
        """A column for each run. The config's differences come right after the monitored value."""
        runs, histories = [self.session, *self.session.overlays], self.session.histories
        scores = in_reading_order({name for history in histories for name in history.evaluated})
        names = sorted(scores[:_MOST_METRICS], key=lambda name: name != self.session.status.monitor)
        bests = [_bests(histories, name) for name in names if not name.startswith("quick/")]
        configs = [run.config for run in runs]
        differences = [
            [[Span(key, "curve1")], *([Span(as_yaml(one[key]) if key in one else "-")] for one in configs)]
            for key in differing_keys(configs)
        ]
        states = ([Span(run.status.state, STATE_ROLES[run.status.state])] for run in runs)
        steps = ([Span(f"{run.status.step:,}")] for run in runs)
        first, last = [[Span("state", "muted")], *states], [[Span("steps", "muted")], *steps]
        return [first, *bests[:1], *differences, *bests[1:], last]

    def _rows(self, width: int) -> Rows:
        columns = [Column(least=14), Column(tail(self.session.label, 20), True, 0, 12, "curve0")]
        for index, overlay in enumerate(self.session.overlays):
            columns.append(Column(tail(overlay.label, 20), True, index + 1, 12, overlay_role(index)))
        if self.session.overlays:
            return Rows.of("best values, and settings that differ", columns, self._entries, airy=2)
        return Rows.of("best values", columns, self._entries, caption=key_hint("c", "adds a run"), airy=2)


def _bests(histories: list[History], name: str) -> list[Line]:
    """Where nothing says which way is better, the last value stands in."""
    plans = (history.facts.latest(Plan) for history in histories)
    mode = next(
        (plan.modes[metric_of(name)] for plan in plans if plan and metric_of(name) in plan.modes), None
    )
    values: list[float | None] = []
    for history in histories:
        row = history.buckets(name)[LOW if mode == "min" else HIGH]
        row = row[np.isfinite(row)]
        values.append(
            float(row.min() if mode == "min" else row.max() if mode else row[-1]) if len(row) else None
        )
    known = [value for value in values if value is not None]
    winner = (min if mode == "min" else max)(known) if mode and len(known) > 1 else np.nan
    cells = (
        [Span(f"★ {spell(name, value)}", "bold good") if value == winner else Span(spell(name, value))]
        for value in values
    )
    return [[Span(name), Span("" if mode else " (last)", "muted")], *cells]
