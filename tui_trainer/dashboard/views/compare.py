"""Runs side by side: one metric's curves, their best values, and the config keys in which they differ."""

import numpy as np
from textual.app import ComposeResult

from tui_trainer.dashboard.chart.curves import build_chart
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import HIGH, LOW
from tui_trainer.dashboard.lines import Span, as_yaml, key_hint, muted, tail
from tui_trainer.dashboard.shortcuts import Shortcut, neighbour, relabelled, shortcuts_in
from tui_trainer.dashboard.theme import STATE_ROLES, overlay_role
from tui_trainer.dashboard.views.base import ChartPanel, ChartView, set_height
from tui_trainer.dashboard.widgets import Column, Row, Rows, Table
from tui_trainer.run.events import Plan
from tui_trainer.run.folder import differing_keys
from tui_trainer.run.names import in_reading_order, metric_of
from tui_trainer.run.text import spell

_MOST_METRICS = 40


class CompareView(ChartView):
    _chosen = _shown = ""

    def compose(self) -> ComposeResult:
        self._entries: list[Row] = []
        yield ChartPanel(lambda: build_chart(self.session, self._shown, self._shown))
        yield Table(self._rows)

    def hints(self) -> list[Shortcut]:
        overlay = [row for row in shortcuts_in("run") if row.call == "compare"]
        return relabelled(overlay, {"c": "add or remove a run"}) + super().hints()

    def _names(self) -> list[str]:
        return in_reading_order(self.session.names, meaning=self.session.history.meaning)

    def action_metric(self, offset: int) -> None:
        if self._shown in (names := self._names()):
            self._chosen = neighbour(names, self._shown, offset)

    def prepare(self) -> None:
        for overlay in self.session.overlays:
            overlay.poll()
        names = self._names()
        choices = (self._chosen, self.session.status.monitor or "", *names)
        self._shown = next((name for name in choices if name in names), "")
        self.metric, self._entries = metric_of(self.session.history.meaning(self._shown)), self._tabulate()
        set_height(self.table, min(len(self._entries) + 3, max(self.size.height // 2, 5)))

    def _tabulate(self) -> list[Row]:
        """A column for each run. The config's differences come right after the monitored value."""
        runs, histories = [self.session, *self.session.overlays], self.session.histories
        scores = in_reading_order({name for one in histories for name in one.evaluated} & self.session.names)
        names = sorted(scores[:_MOST_METRICS], key=lambda name: name != self.session.status.monitor)
        bests = [_bests(histories, name) for name in names if not name.startswith("quick/")]
        configs = [run.config for run in runs]
        differences: list[Row] = [
            [Span(key, "curve1"), *(as_yaml(one[key]) if key in one else "-" for one in configs)]
            for key in differing_keys([run.config for run in runs if not run.folder.foreign])
        ]
        states = [
            muted("state"),
            *(Span(run.status.shown_state, STATE_ROLES[run.status.shown_state]) for run in runs),
        ]
        steps = [muted("steps"), *(Span(f"{run.status.step:,}") for run in runs)]
        return [states, *bests[:1], *differences, *bests[1:], steps]

    def _rows(self, width: int) -> Rows:
        columns = [Column(least=14), Column(tail(self.session.label, 20), True, 0, 12, "curve0")]
        for index, overlay in enumerate(self.session.overlays):
            columns.append(Column(tail(overlay.label, 20), True, index + 1, 12, overlay_role(index)))
        if self.session.overlays:
            return Rows("best values, and settings that differ", columns, self._entries, airy=2)
        return Rows("best values", columns, self._entries, caption=key_hint("c", "adds a run"), airy=2)


def _bests(histories: list[History], name: str) -> Row:
    """Where nothing says which way is better, the last value stands in."""
    plans = filter(None, (history.facts.latest(Plan) for history in histories))
    mode = next((plan.modes[metric_of(name)] for plan in plans if metric_of(name) in plan.modes), None)
    best = min if mode == "min" else max
    values: list[float | None] = []
    for history in histories:
        row = history.buckets(history.own_name(name) or name)[LOW if mode == "min" else HIGH]
        finite = row[np.isfinite(row)].tolist()
        values.append(best(finite if mode else finite[-1:], default=None))
    known = [value for value in values if value is not None]
    winner = best(known) if mode and len(known) > 1 else np.nan
    cells = (Span(f"★ {spell(name, v)}", "bold good") if v == winner else spell(name, v) for v in values)
    return [[Span(name), muted("" if mode else " (last)")], *cells]
