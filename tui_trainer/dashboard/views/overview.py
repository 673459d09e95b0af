"""The first view: a row of numbers, three charts, the table of epochs or evaluations, and recent events."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from textual import events
from textual.app import ComposeResult
from textual.containers import Container

from tui_trainer.dashboard.chart.curves import build_chart
from tui_trainer.dashboard.chart.draw import Chart
from tui_trainer.dashboard.dialogs import Picker
from tui_trainer.dashboard.lines import (
    Line,
    Span,
    age,
    beside,
    box,
    first_fitting,
    fit,
    gap,
    joined,
    key_hint,
    muted,
    note,
    shares,
    tail,
    width_of,
    wrapped,
)
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.views.base import ChartPanel, ChartView, set_height
from tui_trainer.dashboard.views.turns import draw_turns
from tui_trainer.dashboard.widgets import Column, Panel, Row, Rows, Table
from tui_trainer.run.events import Scalars
from tui_trainer.run.names import by_importance, in_reading_order, main_metric, metric_of, outer_rates
from tui_trainer.run.status import Status
from tui_trainer.run.text import cropped, duration, number, plural, rate, spell, three_digits
from tui_trainer.run.timings import bottleneck

_MOST_CURVES = 4
_MOST_TURNS = 6
_BOXED_FROM_HEIGHT = 30
_MANY_NAMES = 12
_LONGEST_CAUSE = 24
_RATE_KEYS = ("optimizer.lr", "scheduler.", "train.warmup_steps")


class OverviewView(ChartView):
    def compose(self) -> ComposeResult:
        yield Panel(lambda width, height: draw_tiles(self.session, width, height), id="tiles")
        yield Panel(lambda width, height: draw_turns(self.session, width, height), id="turns")
        with Container(id="curves"):
            yield ChartPanel(lambda: self._chart("loss"), id="loss")
            yield ChartPanel(lambda: self._chart(self._main()), id="main")
        with Container(id="lower"):
            yield Table(self._table, follows=True)
            with Container(id="side"):
                yield ChartPanel(lambda: self._chart("lr"), id="lr")
                yield Panel(self._events, id="event_lines")

    def prepare(self) -> None:
        rows = min(len(self.session.status.turns), _MOST_TURNS)
        set_height(self.query_one("#turns"), rows and rows + 2 * (self.size.height >= _BOXED_FROM_HEIGHT))

    def _logged(self) -> list[str]:
        """Until our run has logged something, as at the start of a fold, what the overlaid ones have."""
        return next((list(history.series) for history in self.session.histories if history.series), [])

    def _main(self) -> str:
        names = self._logged()
        meaning, monitor = self.session.history.meaning, self.session.status.monitor
        meanings = [meaning(name) for name in names if not _is_bookkeeping(name)]
        own = {metric_of(name) for name in names for turn in self.session.status.turns if f"/{turn}/" in name}
        meanings = [name for name in meanings if metric_of(name) not in own or name == monitor]
        return main_metric(meanings, meaning(monitor or "")) or ("grad_norm" if names else "accuracy")

    def _names(self, metric: str) -> list[str]:
        """Training's own and the monitored one lead, as a narrow legend has room for two."""
        if turns := self.session.status.turns:  # their sum says little
            forms = {
                "loss": ("train/{}/loss", "val/{}/loss"),
                "lr": ("lr/{}",),
                "grad_norm": ("grad_norm/{}",),
            }
            own = (form.format(turn) for form in forms.get(metric, ()) for turn in turns)
            if names := [name for name in own if name in self._logged()]:
                return names[:_MOST_CURVES]
        if metric == "lr" and (rates := outer_rates(self.session.status.metrics, _MOST_CURVES)):
            return [rates[0], *rates[:0:-1]]  # likewise the highest and the lowest
        history = self.session.history
        # Of a script's names for one thing, such as `loss` beside `train/loss`, one is enough.
        meanings = {history.meaning(name) for name in self._logged()}
        alike = in_reading_order(name for name in meanings if metric_of(name) == metric)
        names = [history.own_name(name) or name for name in alike if not name.startswith("test/")]
        names.sort(key=lambda name: name not in (f"train/{metric}", self.session.status.monitor))
        return names[:_MOST_CURVES]

    def _chart(self, metric: str) -> Chart:
        title = {"lr": "learning rate", "grad_norm": "gradient norm"}.get(metric, metric)
        if (score := self.session.status.metrics.get(f"test/{metric}")) is not None:
            title += f" · test {spell(metric, score)}"
        chart = build_chart(self.session, title, *self._names(metric))
        if self.session.status.state == "starting":
            chart.empty = self.session.status.activity or "starting"
        elif metric == "lr" and _has_no_rate(self.session.status):
            chart.empty = "the optimizer has none"
        return chart

    def _names_in(self, panel: str) -> list[str]:
        return self._names(self._main() if panel == "main" else panel)

    async def on_click(self, event: events.Click) -> None:
        for panel in self.query(ChartPanel):
            names = self._names_in(str(panel.id))
            if names and panel.region.contains_point(event.screen_offset):
                await self.screen.run_action(f"enlarge({names[0]!r})")

    async def action_values(self) -> None:
        status = self.session.status
        names = by_importance(status.metrics, status.monitor)
        rows: dict[str, Row] = {name: [name, spell(name, status.metrics[name])] for name in names}
        if name := await Picker("Latest values", [Column(least=10), Column(right=True)], rows).ask():
            await self.screen.run_action(f"enlarge({name!r})")

    def _table(self, width: int) -> Rows:
        facts, status = self.session.history.facts, self.session.status
        names, main = (
            in_reading_order(facts.columns, status.monitor, self.session.history.meaning),
            self._main(),
        )
        by_steps = facts.by_steps or status.watched
        short = width < 12 * len(names) + 12

        def column(name: str) -> Column:
            is_main = metric_of(self.session.history.meaning(name)) in ("loss", main)
            need = 0 if name == status.monitor else 1 + (name == f"train/{main}") if is_main else 5
            title = name.replace("accuracy", "acc").replace("train/", "" if short else "train/")
            return Column(tail(title, 18), True, need)

        def cells(index: int) -> Row:
            row, best = facts.rows[index], status.best
            is_best = best is not None and (best.step == row.step if by_steps else best.epoch == row.epoch)
            role = "bold good" if is_best else ""
            took = row.seconds - (facts.rows[index - 1].seconds if index else 0)
            counts = [f"{row.step:,}"] * by_steps + ["" if row.epoch is None else f"{row.epoch:,}"]
            counts[0] = f"★ {counts[0]}" if is_best else counts[0]
            return [
                *(Span(count, role or "muted") for count in counts[: len(first)]),
                *(Span(number(row.values.get(name)), role) for name in names),
                Span(f"{took:.1f}s" if took < 10 else duration(took), role or "muted"),
            ]

        first = [Column("step" if by_steps else "epoch", True)]
        first += [Column("epoch", True, 1)] if by_steps and status.epoch else []
        columns = [*first, *map(column, names), Column("time", True, 6)]
        noun = "evaluation" if by_steps else "epoch"
        more = key_hint("v", f"all {len(status.metrics):,}") if len(status.metrics) > _MANY_NAMES else ""
        when = "the script logs a validation score" if status.watched else ""
        empty = f"a row appears when {when}" if when else f"a row appears after each {noun}"
        return Rows(f"{noun}s", columns, range(len(facts.rows)), cells, empty, more, airy=3)

    def _events(self, width: int, height: int) -> list[Line]:
        recent = list(self.session.history.facts.event_lines)[2 - height :]
        margin = max((len(f"{line.step:,}") for line in recent), default=0)
        body: list[Line] = []
        for step, text, role, _ in recent:
            rows = wrapped(text, width - 5 - margin, role)[:3] if height > 6 else [[Span(text, role)]]
            for index, row in enumerate(rows):
                body.append([muted(("" if index else f"{step:,}").rjust(margin)), gap(), *row])
        return box("events", body[2 - height :] or note("none yet", width - 4, height - 2), width, height)


def _is_bookkeeping(name: str) -> bool:
    """Of the Hugging Face Trainer, in a watched script."""
    return name.endswith(("_runtime", "_per_second"))


class Tile(NamedTuple):
    titles: tuple[str, ...]  # from long to short
    value: Line
    detail: Line  # a second row, in tall windows
    extra: Span = Span("")  # follows the value where there is room

    def title(self, width: int) -> Span:
        return first_fitting([[muted(title)] for title in self.titles], max(width, 1))[0]


def draw_tiles(session: Session, width: int, height: int) -> list[Line]:
    """In a box each, in one box with the titles along its upper edge, or bare, as the height allows."""
    status = session.status
    tiles = [_best(session), _rate(status), _speed(session), _health(status), _saved(status)]
    if height >= 4:
        needs = [max(len(t.titles[-1]) + 2, width_of(t.value), width_of(t.detail), 16) + 4 for t in tiles]
        sized = zip(tiles, shares(width, needs), strict=True)
        return beside([box(t.title(size - 6).text, [t.value, t.detail], size, 4) for t, size in sized])
    if height < 3:
        blocks = [[fit([title], size), fit(value, size)] for title, value, size in _columns(tiles, width, 2)]
        return [[gap(), *line[:-1]] for line in beside(blocks)]
    top, values = [Span("╭─", "frame")], [gap()]
    for title, value, size in _columns(tiles, width - 3, 3):
        top += [gap(), title, gap(), Span("─" * (size - title.width - 2), "frame")]
        values += fit(value, size)
    return [[*top, Span("╮", "frame")], *box("", [[*values[:-1], Span(values[-1].text[:-2])]], width, 3)[1:]]


def _columns(tiles: list[Tile], width: int, spacing: int) -> Iterator[tuple[Span, Line, int]]:
    """Each tile's title, value and width. Extras, then long titles, are let in while there is room."""
    sizes = [max(len(tile.titles[-1]), width_of(tile.value), 8) + spacing for tile in tiles]
    extras = [(index, width_of(tile.value) + tile.extra.width) for index, tile in enumerate(tiles)]
    titles = [(index, len(tile.titles[0])) for index, tile in enumerate(tiles)]
    for index, wanted in (titles[0], *extras, *titles):
        more = wanted + spacing - sizes[index]
        sizes[index] += more if 0 < more <= width - sum(sizes) else 0
    for tile, size in zip(tiles, shares(width, sizes), strict=True):
        room = size - spacing
        yield tile.title(room), first_fitting([[*tile.value, tile.extra], tile.value], room), size


def _best(session: Session) -> Tile:
    status = session.status
    titles = (f"best {(status.monitor or '')[-28:]}".strip(), "best")
    if (best := status.best) is None:
        return Tile(titles, [muted("-")], [muted("not evaluated yet")])
    when = muted(f"step {best.step:,}" if status.watched else f"epoch {best.epoch:,}, step {best.step:,}")
    brief = f" at {best.step:,}" if session.history.facts.by_steps else f" ep {best.epoch:,}"
    return Tile(titles, [Span(number(best.value), "bold good")], [when], muted(brief))


def _has_no_rate(status: Status) -> bool:
    """Some optimizers work out their own step sizes. Only a first step shows it."""
    return bool(status.step) and status.lr is None and "lr" not in status.metrics


def _rate(status: Status) -> Tile:
    titles = ("learning rate", "lr")
    if _has_no_rate(status):
        return Tile(titles, [muted("none")], [muted("up to the optimizer")])
    # A finished run has no next step, for which a schedule would often give 0.
    value = [Span(rate(status.metrics.get("lr") if status.state == "finished" else status.lr), "bold")]
    if rates := outer_rates(status.metrics):  # as the last step had them
        ends = dict.fromkeys(rate(float(f"{status.metrics[name]:.2g}")) for name in reversed(rates))
        value = [Span("–".join(ends), "bold")]
    if len(set(status.turns.values())) > 1:
        return Tile(titles, value, [muted("steered by turn")])
    if status.lr_factor == 1:
        unsteered = "the script's own" if status.watched else "as configured"
        was_set = any(re.sub(r"^turns\.[^.]+\.", "", key).startswith(_RATE_KEYS) for key in status.settings)
        return Tile(titles, value, [muted("set live" if was_set else unsteered)])
    factor = f"×{status.lr_factor:.3g}"
    cause = f", {plural(status.rollbacks, 'rollback')}" if status.rollbacks else " by hand"
    return Tile(titles, value, [Span(factor, "curve2"), muted(cause)], Span(f" {factor}", "curve2"))


def _speed(session: Session) -> Tile:
    status = session.status
    block = session.history.facts.latest(Scalars)  # which also tells during a pause
    titles = ("tokens/s" if status.tokens_per_second or (block and block.tokens) else "samples/s",)
    if status.watched:  # its batches are unknown to us
        titles = ("steps/s",)
        if status.steps_per_second and not status.activity:
            each = muted(f"{three_digits(1000 / status.steps_per_second)} ms a step")
            return Tile(titles, [Span(three_digits(status.steps_per_second), "bold")], [each])
    if status.state != "running" or status.samples_per_second is None:
        return Tile(titles, [muted("-")], [muted(status.activity or f"{duration(status.seconds)} trained")])
    value = [Span(three_digits(status.tokens_per_second or status.samples_per_second), "bold")]
    if activity := status.activity:
        return Tile(titles, value, [Span(activity, "accent")], Span(f" {activity.split()[0]}", "accent"))
    if cause := bottleneck(session.history.facts.timings):
        detail = Span(cropped(f"{cause.share:.0%} {cause.brief}", _LONGEST_CAUSE), "warning")
        return Tile(titles, value, [detail], Span(f" {cause.word}!", "warning"))
    return Tile(titles, value, [muted(f"{three_digits(status.steps_per_second or 0)} steps/s")])


def _health(status: Status) -> Tile:
    skips, titles = status.skips, ("NaN loss/grad/in a row", "NaN loss/grad/row")
    counts = ((skips.loss, "warning"), (skips.gradient, "warning"), (skips.in_a_row, "bad"))
    spans = (Span(f"{count:,}", f"bold {role if count else 'good'}") for count, role in counts)
    detail = f"{plural(status.skipped_steps, 'step')} skipped" if status.skipped_steps else "no step skipped"
    detail = "counted, not skipped" if status.watched and not status.skipped_steps else detail
    return Tile(titles, joined(spans, Span(" / ", "frame")), [muted(detail)])


def _saved(status: Status) -> Tile:
    titles = ("checkpoint", "saved")
    if status.checkpoint_step is None or status.checkpoint_time is None:
        return Tile(titles, [muted("none yet" if status.live else "none")], [])
    step = f"step {status.checkpoint_step:,}"
    if not status.live:
        return Tile(titles, [Span(step, "bold")], [muted("the last one")])
    return Tile(titles, [Span(age(status.updated - status.checkpoint_time), "bold")], [muted(step)])
