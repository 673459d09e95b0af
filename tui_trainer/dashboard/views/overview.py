"""The first view: numbers, three charts, the epoch table and recent events."""

from textual.app import ComposeResult
from textual.containers import Container

from tui_trainer.dashboard.chart.curves import build_chart, spell
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.data.names import in_reading_order, main_metric, metric_of
from tui_trainer.dashboard.lines import Line, Span, box, gap, note, tail, wrapped
from tui_trainer.dashboard.views.base import ChartView
from tui_trainer.dashboard.views.vitals import draw_vitals, has_no_rate
from tui_trainer.dashboard.widgets.chart import ChartPanel
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.run.text import duration, number

_MOST_CURVES = 4


class OverviewView(ChartView):
    def compose(self) -> ComposeResult:
        self.table = Table(self._epochs, follows=True, id="epochs")
        yield Panel(lambda width, height: draw_vitals(self.session, width, height), id="vitals")
        with Container(id="curves"):
            yield ChartPanel(lambda: self._chart("loss"), id="loss")
            yield ChartPanel(lambda: self._chart(self._main()), id="main")
        with Container(id="lower"):
            yield self.table
            with Container(id="side"):
                yield ChartPanel(lambda: self._chart("lr"), id="lr")
                yield Panel(self._happenings, id="happenings")

    def metric(self) -> str:
        return "loss"

    def _logged(self) -> list[str]:
        """Until our run has logged something, as at the start of a fold, what the overlaid ones have."""
        return next((list(history.series) for history in self.session.histories if history.series), [])

    def _main(self) -> str:
        names = self._logged()
        return main_metric(names, self.session.status.monitor) or ("grad_norm" if names else "accuracy")

    def _names(self, metric: str) -> list[str]:
        """Training's own and the monitored one lead, as a narrow legend has room for two."""
        names = in_reading_order(name for name in self._logged() if metric_of(name) == metric)
        names.sort(key=lambda name: name not in (f"train/{metric}", self.session.status.monitor))
        return [name for name in names if not name.startswith("test/")][:_MOST_CURVES]

    def _chart(self, metric: str) -> Chart:
        title = {"lr": "learning rate", "grad_norm": "gradient norm"}.get(metric, metric)
        if (score := self.session.status.metrics.get(f"test/{metric}")) is not None:
            title += f" · test {spell(metric, score)}"
        chart = build_chart(self.session, self.look, title, self._names(metric))
        if self.session.status.state == "starting":
            chart.empty = self.session.status.activity or "starting"
        elif metric == "lr" and has_no_rate(self.session.status):
            chart.empty = "the optimizer has none"
        return chart

    async def on_chart_panel_clicked(self, message: ChartPanel.Clicked) -> None:
        metric = self._main() if message.panel.id == "main" else str(message.panel.id)
        for name in self._names(metric)[:1]:
            await self.screen.run_action(f"enlarge({name!r})")

    def _epochs(self, width: int) -> Rows:
        facts, status = self.session.history.facts, self.session.status
        names, main = in_reading_order(facts.epoch_columns), self._main()
        short = width < 12 * len(names) + 12

        def column(name: str) -> Column:
            need = 0 if name == status.monitor else 1 if metric_of(name) in ("loss", main) else 5
            title = name.replace("accuracy", "acc").replace("train/", "" if short else "train/")
            return Column(tail(title, 18), True, need + (need == 1 and name == f"train/{main}"))

        def row(index: int) -> list[Line]:
            entry, best = facts.epochs[index], status.best
            is_best = best is not None and best.epoch == entry.epoch
            role = "bold good" if is_best else ""
            values = dict(zip(facts.epoch_columns, entry.values, strict=False))
            took = entry.seconds - (facts.epochs[index - 1].seconds if index else 0)
            return [
                [Span(f"★ {entry.epoch:,}" if is_best else f"{entry.epoch:,}", role or "muted")],
                *([Span(number(values.get(name)), role)] for name in names),
                [Span(f"{took:.1f}s" if took < 10 else duration(took), role or "muted")],
            ]

        columns = [Column("epoch", True), *map(column, names), Column("time", True, 6)]
        return Rows("epochs", columns, len(facts.epochs), row, "a row appears after each epoch", airy=3)

    def _happenings(self, width: int, height: int) -> list[Line]:
        recent = list(self.session.history.facts.happenings)[2 - height :]
        margin = max((len(f"{happening.step:,}") for happening in recent), default=0)
        body: list[Line] = []
        for step, text, role, _ in recent:
            rows = wrapped(text, width - 5 - margin, role)[:3] if height > 6 else [[Span(text, role)]]
            for index, row in enumerate(rows):
                body.append([Span(("" if index else f"{step:,}").rjust(margin), "muted"), gap(), *row])
        return box("events", body[2 - height :] or note("none yet", width - 4, height - 2), width, height)
