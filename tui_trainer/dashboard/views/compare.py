"""Runs side by side: one metric's curves, their best values, and the config keys in which they differ."""

import contextlib
from typing import Any

import numpy as np
from textual.app import ComposeResult

from tui_trainer.dashboard.actions import Action, actions_in, relabelled
from tui_trainer.dashboard.chart.curves import build_chart, spell
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.names import in_reading_order, metric_of
from tui_trainer.dashboard.data.series import HIGH, LOW
from tui_trainer.dashboard.lines import Line, Span, as_yaml, tail
from tui_trainer.dashboard.theme import overlay_role
from tui_trainer.dashboard.views.base import ChartView, set_height
from tui_trainer.dashboard.widgets.bars import STATE_ROLES
from tui_trainer.dashboard.widgets.chart import ChartPanel
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Launched, Plan
from tui_trainer.run.read.listing import differing_keys
from tui_trainer.run.status import Status

_MOST_METRICS = 40


class CompareView(ChartView):
    _chosen = ""

    def compose(self) -> ComposeResult:
        self.table = Table(self._rows)
        self._entries: list[list[Line]] = []
        self._columns: list[Column] = []
        yield ChartPanel(self._chart)
        yield self.table

    def hints(self) -> list[Action]:
        overlay = [action for action in actions_in("run") if action.call == "compare"]
        return relabelled(overlay, {"c": "add or remove a run"}) + super().hints()

    def metric(self) -> str:
        return metric_of(self._name_shown())

    def _names(self) -> list[str]:
        return in_reading_order({name for history in self.session.histories for name in history.series})

    def _name_shown(self) -> str:
        names = self._names()
        return (
            next((name for name in (self._chosen, self.session.status.monitor, *names) if name in names), "")
            or ""
        )

    def action_metric(self, offset: int) -> None:
        if names := self._names():
            self._chosen = names[(names.index(self._name_shown()) + offset) % len(names)]

    def _chart(self) -> Chart:
        name = self._name_shown()
        return build_chart(self.session, self.look, name, [name])

    def prepare(self) -> None:
        self._tabulate()
        set_height(self.table, min(len(self._entries) + 3, max(self.size.height // 2, 5)))

    def _statuses(self) -> list[Status]:
        for overlay in self.session.overlays:
            if overlay.status.live:
                with contextlib.suppress(Refusal, OSError):
                    overlay.status = overlay.watch.status()
        return [self.session.status, *(overlay.status for overlay in self.session.overlays)]

    def _tabulate(self) -> None:
        """A column for each run. The config's differences come right after the monitored value."""
        session, statuses = self.session, self._statuses()
        histories = session.histories
        configs = [_config(history, status) for history, status in zip(histories, statuses, strict=True)]
        names = in_reading_order({name for history in histories for name in history.evaluated})[
            :_MOST_METRICS
        ]
        names.sort(key=lambda name: name != session.status.monitor)
        bests = [_bests(histories, name) for name in names if not name.startswith("quick/")]
        differences = [
            [
                [Span(key, "curve1")],
                *([Span(as_yaml(config[key]) if key in config else "-")] for config in configs),
            ]
            for key in differing_keys(configs)
        ]
        labels = [
            (session.label, "curve0"),
            *((o.label, overlay_role(i)) for i, o in enumerate(session.overlays)),
        ]
        self._columns = [
            Column(least=14),
            *(
                Column(label, True, index, 12, role)
                for index, (label, role) in enumerate((tail(text, 20), role) for text, role in labels)
            ),
        ]
        self._entries = [
            [
                [Span("state", "muted")],
                *([Span(status.state, STATE_ROLES[status.state])] for status in statuses),
            ],
            *bests[:1],
            *differences,
            *bests[1:],
            [[Span("steps", "muted")], *([Span(f"{status.step:,}")] for status in statuses)],
        ]

    def _rows(self, width: int) -> Rows:
        caption = (
            []
            if self.session.overlays
            else [Span("c", "bold accent", "c"), Span(" adds a run", "muted", "c")]
        )
        title = "best values, and settings that differ" if self.session.overlays else "best values"
        return Rows.of(title, self._columns, self._entries, caption=caption, airy=2)


def _config(history: History, status: Status) -> dict[str, Any]:
    launched = history.facts.latest(Launched)
    return {**(launched.config if launched else {}), **status.settings}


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
