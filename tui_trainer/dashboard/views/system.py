"""The training host: where a step's time goes, its GPUs, CPU, memory and disk, and the ranks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from textual.app import ComposeResult
from textual.containers import Container
from textual.dom import DOMNode

from tui_trainer.dashboard.chart.canvas import DOTS_ACROSS, Canvas
from tui_trainer.dashboard.chart.scale import round_up
from tui_trainer.dashboard.data.facts import Facts
from tui_trainer.dashboard.lines import (
    Line,
    Span,
    beside,
    box,
    gap,
    meter,
    muted,
    shares,
)
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.views.base import View, set_height, show
from tui_trainer.dashboard.views.time_split import operations, speeds, time_lines
from tui_trainer.dashboard.widgets import Column, Panel, Row, Rows, Table
from tui_trainer.run.events import Profiled, Ranks, System
from tui_trainer.run.text import plural, size, three_digits

_MISSING = muted("not available")
_LEAST_WIDTH, _LEAST_HEIGHT = 26, 6
_LEAST_HOST_ROWS = 4
_TOPS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)


class SystemView(View):
    _shows_profile = False

    def compose(self) -> ComposeResult:
        self._time = Panel(self._draw_time, id="time")
        self._figures = Container(self._time, Table(self._host), id="figures")
        self._trends = Panel(lambda width, height: _draw_trends(self.session, width, height))
        self._profile = Table(lambda width: operations(self.session, width))
        self._profile.display = False
        yield from (self._figures, self._trends, self._profile)

    def scopes(self) -> dict[str, DOMNode]:
        return super().scopes() | ({"list": self._profile} if self._shows_profile else {})

    def action_profile(self) -> None:
        self._shows_profile |= self.session.send("profile")

    def action_operations(self) -> None:
        if self._shows_profile or self.session.history.facts.latest(Profiled):
            self._shows_profile = not self._shows_profile
        else:
            self.session.notices.refuse("the run has not been profiled")

    def back(self) -> bool:
        showed, self._shows_profile = self._shows_profile, False
        return showed

    def prepare(self) -> None:
        (width, height), facts = self.size, self.session.history.facts
        set_height(self._profile, height * self._shows_profile)
        if self._shows_profile:
            show(self._figures, False)
            show(self._trends, False)
            return
        side_by_side = self.screen.has_class("-wide")
        inner, room = (width * 2 // 5 - 4, height) if side_by_side else (width - 4, height - _LEAST_HOST_ROWS)
        time_rows = len(time_lines(self.session, inner, room - 2)) + 2
        host_rows = max(len(self._host(width - 4).items), 1) + 2
        rows = max(time_rows, host_rows) if side_by_side else time_rows + host_rows
        rows = rows if height - rows >= 4 and (facts.system or facts.timings) else height
        set_height(self._time, rows if side_by_side else time_rows)
        set_height(self._figures, rows)
        set_height(self._trends, height - rows)

    def _draw_time(self, width: int, height: int) -> list[Line]:
        return box("where a step's time goes", time_lines(self.session, width - 4, height - 2), width, height)

    def _host(self, width: int) -> Rows:
        facts, status = self.session.history.facts, self.session.status
        gauges = list(_host_gauges(facts.system[-1])) if facts.system else []
        if (ranks := facts.latest(Ranks)) and len(ranks.ranks) > 1:
            gauges += _rank_gauges(ranks)
        cells = partial(_Gauge.cells, width=min(max(width - 52, 6), width // 4, 30))
        caption = muted(f"{status.device} {status.precision}" if status.device else "")
        columns = [Column(), Column(need=1), Column(least=12)]
        return Rows(status.host or "host", columns, gauges, cells, "no readings yet", caption)


class _Gauge(NamedTuple):
    label: str
    share: float | None
    text: str
    remark: str = ""
    tight: float = np.inf  # the share from which its bar is red

    def cells(self, width: int) -> Row:
        role = "bad" if (self.share or 0) > self.tight else "accent"
        bar = gap(width) if self.share is None else meter(self.share, width, role)
        return [self.label, bar, [Span(self.text) if self.text else _MISSING, muted(self.remark)]]


def _memory(label: str, used: int | None, total: int | None, tight: float, own: int | None = None) -> _Gauge:
    text = f"{size(used)} of {size(total)}" + (f", this run {size(own)}" if own else "")
    return _Gauge(label, _share(used, total), "" if used is None else text, tight=tight)


def _peak(peak: int | None, limit: int | None, whose: str) -> Iterator[_Gauge]:
    if peak is not None:
        yield _memory("  peak", peak, limit, 0.9)._replace(remark=f"  {whose}")


def _host_gauges(host: System) -> Iterator[_Gauge]:
    cores = f" of {plural(host.cpu_count, 'core')}" if host.cpu_count else ""
    cpu = "" if host.cpu_percent is None else f"{host.cpu_percent:.0f}%{cores}"
    yield _Gauge("CPU", _share(host.cpu_percent, 100), cpu)
    yield _memory("memory", host.memory_used, host.memory_total, 0.9, host.process_memory)
    yield from _peak(host.process_peak, host.memory_limit, "this run")
    free = _share(host.disk_free, host.disk_total)
    disk = "" if host.disk_free is None else f"{size(host.disk_free)} free"
    yield _Gauge("disk", None if free is None else 1 - free, disk, tight=0.95)
    if not host.gpus:
        yield _Gauge("GPU", None, "")
    for gpu in sorted(host.gpus, key=lambda gpu: not gpu.in_use):
        readings = (gpu.percent, gpu.celsius, gpu.watts)
        use, heat, power = ("-" if reading is None else f"{reading:.0f}" for reading in readings)
        text = f"{use}%, {heat}°C, {power} W" + (f" of {gpu.watts_limit:.0f}" if gpu.watts_limit else "")
        remark = f"  {gpu.name}" + ("" if gpu.in_use else ", not this run's")
        yield _Gauge(f"GPU {gpu.index}", _share(gpu.percent, 100), text, remark)
        if gpu.in_use:
            yield _memory("  memory", gpu.memory_used, gpu.memory_total, 0.97)
            yield from _peak(gpu.memory_peak, gpu.memory_total, "its tensors")


def _rank_gauges(ranks: Ranks) -> Iterator[_Gauge]:
    fastest = max(rank.samples_per_second or 0 for rank in ranks.ranks)
    for rank in ranks.ranks:
        speed = "-" if rank.samples_per_second is None else f"{rank.samples_per_second:,.0f}"
        gpu = f", GPU {size(rank.gpu_memory)}" if rank.gpu_memory else ""
        text = f"{speed} samples/s, {size(rank.memory)}{gpu}"
        yield _Gauge(f"rank {rank.rank}", _share(rank.samples_per_second, fastest), text, f"  {rank.host}")


class _Trend(NamedTuple):
    title: str
    role: str
    values: Sequence[float | None]
    is_share: bool = True


def _share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole and 0 <= part / whole < 1e6 else None


def _draw_trends(session: Session, width: int, height: int) -> list[Line]:
    """As many as fit, the most telling first."""
    trends = [one for one in _trends(session.history.facts) if one.values or not session.status.watched]
    down = 2 if height >= 2 * _LEAST_HEIGHT else 1
    across = max(min(width // _LEAST_WIDTH, len(trends) // down), 1)
    lines = []
    for row, rows in enumerate(shares(height, [1] * down)):
        parts = zip(trends[row * across :], shares(width, [1] * across), strict=False)
        lines += beside([_draw(trend, columns, rows) for trend, columns in parts])
    return lines


def _trends(facts: Facts) -> list[_Trend]:
    readings, timings = facts.system, list(facts.timings)
    trends = [_Trend("steps/s", "curve3", speeds(timings), is_share=False)]
    if readings and (first := next((gpu for gpu in readings[-1].gpus if gpu.in_use), None)):
        own = [gpu for reading in readings for gpu in reading.gpus if gpu.index == first.index]
        trends += [
            _Trend(f"GPU {first.index}", "curve0", [_share(gpu.percent, 100) for gpu in own]),
            _Trend("GPU memory", "curve2", [_share(gpu.memory_used, gpu.memory_total) for gpu in own]),
        ]
    return [
        *trends,
        _Trend("CPU", "curve0", [_share(reading.cpu_percent, 100) for reading in readings]),
        _Trend("data wait", "curve1", [_share(each.data, each.data + each.compute) for each in timings]),
        _Trend("memory", "curve2", [_share(each.memory_used, each.memory_total) for each in readings]),
    ]


def _draw(trend: _Trend, width: int, height: int) -> list[Line]:
    """From 0 up, a cell for each reading, the newest at the right. Missing ones leave a gap."""
    canvas = Canvas(max(width - 4, 1), max(height - 2, 1))
    shown = trend.values[-canvas.width :]
    top = 1.0 if trend.is_share else round_up(max(filter(None, shown), default=1.0), _TOPS)
    heights = np.array([None] * (canvas.width - len(shown)) + list(shown), float) / top
    canvas.fill(0, (heights.repeat(DOTS_ACROSS).clip(0, 1) * canvas.top).round(), trend.role)
    spell = "{:.0%}".format if trend.is_share else three_digits
    latest = _MISSING if not shown or shown[-1] is None else spell(shown[-1])
    foot = muted(f"0 to {'100%' if trend.is_share else f'{top:,g}'}")
    return box(trend.title, canvas.rows(), width, height, latest, foot)
