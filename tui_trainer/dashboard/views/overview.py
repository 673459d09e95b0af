"""The first view: a row of numbers, three charts, the epoch table and recent events."""

from typing import NamedTuple

from textual.app import ComposeResult
from textual.containers import Container

from tui_trainer.dashboard.chart.curves import build_chart, spell
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.data.facts import in_reading_order, main_metric, metric_of
from tui_trainer.dashboard.lines import (
    Line,
    Span,
    age,
    beside,
    box,
    first_fitting,
    fit,
    gap,
    note,
    shares,
    tail,
    three_digits,
    width_of,
    wrapped,
)
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.views.base import ChartPanel, ChartView
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.run.status import Status
from tui_trainer.run.text import duration, number, plural, rate

_MOST_CURVES = 4


class OverviewView(ChartView):
    def compose(self) -> ComposeResult:
        self.table = Table(self._epochs, follows=True, id="epochs")
        yield Panel(lambda width, height: draw_tiles(self.session, width, height), id="tiles")
        with Container(id="curves"):
            yield ChartPanel(lambda: self._chart("loss"), id="loss")
            yield ChartPanel(lambda: self._chart(self._main()), id="main")
        with Container(id="lower"):
            yield self.table
            with Container(id="side"):
                yield ChartPanel(lambda: self._chart("lr"), id="lr")
                yield Panel(self._events, id="event_lines")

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
        chart = build_chart(self.session, self.options, title, self._names(metric))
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

    def _events(self, width: int, height: int) -> list[Line]:
        recent = list(self.session.history.facts.event_lines)[2 - height :]
        margin = max((len(f"{line.step:,}") for line in recent), default=0)
        body: list[Line] = []
        for step, text, role, _ in recent:
            rows = wrapped(text, width - 5 - margin, role)[:3] if height > 6 else [[Span(text, role)]]
            for index, row in enumerate(rows):
                body.append([Span(("" if index else f"{step:,}").rjust(margin), "muted"), gap(), *row])
        return box("events", body[2 - height :] or note("none yet", width - 4, height - 2), width, height)


class Tile(NamedTuple):
    titles: tuple[str, ...]  # from long to short
    value: Line
    extra: Line  # follows the value where there is room
    detail: Line  # a second row, in tall windows


def draw_tiles(session: Session, width: int, height: int) -> list[Line]:
    status = session.status
    tiles = [_best(status), _rate(status), _speed(session), _health(status), _saved(status)]
    if height >= 4:
        sizes = shares(
            width, [max(len(t.titles[-1]) + 2, width_of(t.value), width_of(t.detail), 16) + 4 for t in tiles]
        )
        return beside([_boxed(tile, size) for tile, size in zip(tiles, sizes, strict=True)])
    return _strip(tiles, width) if height == 3 else _bare(tiles, width)


def _columns(tiles: list[Tile], width: int, spacing: int) -> list[tuple[Line, Line, int]]:
    """Each tile's title, value and width. Extras, then long titles, are let in while there is room."""
    sizes = [max(len(tile.titles[-1]), width_of(tile.value), 8) + spacing for tile in tiles]
    extras = [(index, width_of(tile.value + tile.extra)) for index, tile in enumerate(tiles)]
    titles = [(index, len(tile.titles[0])) for index, tile in enumerate(tiles)]
    for index, wanted in (titles[0], *extras, *titles):
        more = wanted + spacing - sizes[index]
        sizes[index] += more if 0 < more <= width - sum(sizes) else 0
    return [
        (
            _title(tile, size - spacing),
            first_fitting([tile.value + tile.extra, tile.value], size - spacing),
            size,
        )
        for tile, size in zip(tiles, shares(width, sizes), strict=True)
    ]


def _strip(tiles: list[Tile], width: int) -> list[Line]:
    """One box, with the titles along its upper edge."""
    top, values = [Span("╭─", "frame")], [gap()]
    for title, value, size in _columns(tiles, width - 3, 3):
        top += [gap(), *title, gap(), Span("─" * (size - width_of(title) - 2), "frame")]
        values += fit(value, size)
    return [[*top, Span("╮", "frame")], *box("", [[*values[:-1], Span(values[-1].text[:-2])]], width, 3)[1:]]


def _bare(tiles: list[Tile], width: int) -> list[Line]:
    blocks = [[fit(title, size), fit(value, size)] for title, value, size in _columns(tiles, width, 2)]
    return [[gap(), *line[:-1]] for line in beside(blocks)]


def _title(tile: Tile, width: int) -> Line:
    return first_fitting([[Span(title, "muted")] for title in tile.titles], width)


def _boxed(tile: Tile, width: int) -> list[Line]:
    return box("".join(span.text for span in _title(tile, width - 6)), [tile.value, tile.detail], width, 4)


def _muted(text: str) -> Line:
    return [Span(text, "muted")]


def _best(status: Status) -> Tile:
    titles = (f"best {(status.monitor or '')[-28:]}".strip(), "best")
    if (best := status.best) is None:
        return Tile(titles, _muted("-"), [], _muted("not evaluated yet"))
    value = [Span(number(best.value), "bold good")]
    return Tile(
        titles, value, _muted(f" ep {best.epoch:,}"), _muted(f"epoch {best.epoch:,}, step {best.step:,}")
    )


def has_no_rate(status: Status) -> bool:
    """Some optimizers work out their own step sizes. Only a first step shows it."""
    return bool(status.step) and status.lr is None and "lr" not in status.metrics


def _rate(status: Status) -> Tile:
    if has_no_rate(status):
        return Tile(("learning rate", "lr"), _muted("none"), [], _muted("up to the optimizer"))
    # A finished run has no next step, for which a schedule would often give 0.
    value = [Span(rate(status.metrics.get("lr") if status.state == "finished" else status.lr), "bold")]
    if status.lr_factor == 1:
        return Tile(("learning rate", "lr"), value, [], _muted("as configured"))
    factor = Span(f"×{status.lr_factor:.3g}", "curve2")
    cause = f", {plural(status.rollbacks, 'rollback')}" if status.rollbacks else " by hand"
    return Tile(("learning rate", "lr"), value, [gap(), factor], [factor, *_muted(cause)])


def _speed(session: Session) -> Tile:
    status, titles = session.status, ("samples/s",)
    if status.state != "running" or status.samples_per_second is None:
        return Tile(titles, _muted("-"), [], _muted(status.activity or f"{duration(status.seconds)} trained"))
    value = [Span(three_digits(status.samples_per_second), "bold")]
    if status.activity:
        return Tile(
            titles,
            value,
            [Span(f" {status.activity.split()[0]}", "accent")],
            [Span(status.activity, "accent")],
        )
    if share := session.history.facts.loader_share:
        return Tile(
            titles, value, [Span(" loader!", "warning")], [Span(f"{share:.0%} waiting for data", "warning")]
        )
    return Tile(titles, value, [], _muted(f"{three_digits(status.steps_per_second or 0)} steps/s"))


def _health(status: Status) -> Tile:
    skips = status.skips
    counts = ((skips.loss, "warning"), (skips.gradient, "warning"), (skips.in_a_row, "bad"))
    loss, gradient, streak = (
        Span(f"{count:,}", f"bold {role if count else 'good'}") for count, role in counts
    )
    slash = Span(" / ", "frame")
    detail = f"{plural(status.skipped_steps, 'step')} skipped" if status.skipped_steps else "no step skipped"
    titles = ("NaN loss/grad/in a row", "NaN loss/grad/row")
    return Tile(titles, [loss, slash, gradient, slash, streak], [], _muted(detail))


def _saved(status: Status) -> Tile:
    titles = ("checkpoint", "saved")
    if status.checkpoint_step is None or status.checkpoint_time is None:
        return Tile(titles, _muted("none yet" if status.live else "none"), [], [])
    step = f"step {status.checkpoint_step:,}"
    if not status.live:
        return Tile(titles, [Span(step, "bold")], [], _muted("the last one"))
    return Tile(titles, [Span(age(status.updated - status.checkpoint_time), "bold")], [], _muted(step))
