"""The training host: where a step's time goes, its GPUs, CPU, memory and disk, and the ranks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from textual.app import ComposeResult
from textual.containers import Container

from tui_trainer.dashboard.chart.canvas import DOTS_ACROSS, Canvas
from tui_trainer.dashboard.chart.scale import round_up
from tui_trainer.dashboard.data.facts import Facts
from tui_trainer.dashboard.lines import Line, Span, beside, box, fit, meter, shares, three_digits, wrapped
from tui_trainer.dashboard.views.base import View, set_height
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.run.events import GpuReading, Ranks, System, Timing
from tui_trainer.run.text import plural, size

_PHASES = {"data": "curve1", "compute": "curve0", "evaluation": "curve2", "saving": "curve3"}
MISSING = [Span("not available", "muted")]

_LEAST_WIDTH, _LEAST_HEIGHT = 26, 6
_TOPS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)


class SystemView(View):
    def compose(self) -> ComposeResult:
        self._time = Panel(self._draw_time, id="time")
        self.table = Table(self._host, id="host")
        self._figures = Container(self._time, self.table, id="figures")
        self._trends = Panel(lambda width, height: draw_trends(self.session.history.facts, width, height))
        yield from (self._figures, self._trends)

    def prepare(self) -> None:
        (width, height), facts = self.size, self.session.history.facts
        side_by_side = self.screen.has_class("-wide")
        time_rows = len(self._time_lines((width * 2 // 5 if side_by_side else width) - 4)) + 2
        host_rows = max(self._host(width - 4).count, 1) + 2
        rows = max(time_rows, host_rows) if side_by_side else time_rows + host_rows
        rows = rows if height - rows >= 4 and (facts.system or facts.timings) else height
        set_height(self._time, rows if side_by_side else time_rows)
        set_height(self._figures, rows)
        set_height(self._trends, height - rows)

    def _time_lines(self, width: int) -> list[Line]:
        timings = self.session.history.facts.recent_timings
        seconds = {phase: sum(getattr(timing, phase) for timing in timings) for phase in _PHASES}
        if not (total := sum(seconds.values())) > 0:
            return [[Span("not measured yet" if self.session.status.live else "not measured", "muted")]]
        speed = next((speed for speed in reversed(speeds(timings)) if speed), None)
        lines = [
            [
                Span(phase.ljust(11)),
                *meter(part / total, width - 25, _PHASES[phase]),
                Span(f"{part / total:5.0%}", "bold"),
                Span(_moment(part / total / speed).rjust(9) if speed else "", "muted"),
            ]
            for phase, part in seconds.items()
        ]
        hint = "Saving takes much of the time. Save less often." if seconds["saving"] > 0.2 * total else ""
        if share := self.session.history.facts.loader_share:
            hint = (
                f"The loader is the bottleneck: steps wait {share:.0%} of their time. Give it more workers."
            )
        return lines + wrapped(hint, width, "warning")

    def _draw_time(self, width: int, height: int) -> list[Line]:
        return box("where a step's time goes", self._time_lines(width - 4), width, height)

    def _host(self, width: int) -> Rows:
        facts, status = self.session.history.facts, self.session.status
        bar = min(max(width - 52, 6), width // 4, 30)
        rows = _readings(facts.system[-1], bar) if facts.system else []
        if (ranks := facts.latest(Ranks)) and len(ranks.ranks) > 1:
            rows += _rank_rows(ranks, bar)
        caption = [Span(f"{status.device} {status.precision}", "muted")] if status.device else []
        columns = [Column(), Column(need=1), Column(least=12)]
        return Rows(status.host or "host", columns, len(rows), rows.__getitem__, "no readings yet", caption)


def _moment(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 2}f} ms"


def _row(label: str, share: float | None, text: str, width: int, *, tight: float = 0.9) -> list[Line]:
    if share is None:
        return [[Span(label)], fit([], width), [Span(text)] if text else MISSING]
    return [[Span(label)], meter(share, width, "bad" if share > tight else "accent"), [Span(text)]]


def _of(part: int | None, whole: int | None) -> str:
    return "" if part is None else f"{size(part)} of {size(whole)}"


def _readings(system: System, width: int) -> list[list[Line]]:
    cpu = "" if system.cpu_percent is None else f"{system.cpu_percent:.0f}%"
    cpu += f" of {plural(system.cpu_count, 'core')}" if cpu and system.cpu_count else ""
    memory = _of(system.memory_used, system.memory_total)
    memory += f", this run {size(system.process_memory)}" if memory and system.process_memory else ""
    free = share_of(system.disk_free, system.disk_total)
    disk = "" if system.disk_free is None else f"{size(system.disk_free)} free"
    gpus = [
        row for gpu in sorted(system.gpus, key=lambda gpu: not gpu.in_use) for row in _gpu_rows(gpu, width)
    ]
    return [
        _row("CPU", share_of(system.cpu_percent, 100), cpu, width, tight=2),
        _row("memory", share_of(system.memory_used, system.memory_total), memory, width),
        _row("disk", None if free is None else 1 - free, disk, width, tight=0.95),
        *(gpus or [_row("GPU", None, "", width)]),
    ]


def _gpu_rows(gpu: GpuReading, width: int) -> list[list[Line]]:
    def reading(value: float | None, unit: str) -> str:
        return f"{'-' if value is None else f'{value:.0f}'}{unit}"

    power = reading(gpu.watts, " W") + (f" of {gpu.watts_limit:.0f}" if gpu.watts_limit else "")
    text = f"{reading(gpu.percent, '%')}, {reading(gpu.celsius, '°C')}, {power}"
    use = _row(f"GPU {gpu.index}", share_of(gpu.percent, 100), text, width, tight=2)
    use[2] = [*use[2], Span(f"  {gpu.name}" + ("" if gpu.in_use else ", not this run's"), "muted")]
    memory = _row(
        "  memory",
        share_of(gpu.memory_used, gpu.memory_total),
        _of(gpu.memory_used, gpu.memory_total),
        width,
        tight=0.97,
    )
    return [use, memory] if gpu.in_use else [use]


def _rank_rows(ranks: Ranks, width: int) -> list[list[Line]]:
    fastest = max(rank.samples_per_second or 0 for rank in ranks.ranks)
    rows = []
    for rank in ranks.ranks:
        speed = "-" if rank.samples_per_second is None else f"{rank.samples_per_second:,.0f}"
        text = f"{speed} samples/s, {size(rank.memory)}" + (
            f", GPU {size(rank.gpu_memory)}" if rank.gpu_memory else ""
        )
        rows.append(
            _row(f"rank {rank.rank}", share_of(rank.samples_per_second, fastest), text, width, tight=2)
        )
        rows[-1][2] = [*rows[-1][2], Span(f"  {rank.host}", "muted")]
    return rows


class _Trend(NamedTuple):
    title: str
    role: str
    values: Sequence[float | None]
    is_share: bool = True


def share_of(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole and 0 <= part / whole < 1e6 else None


def speeds(timings: Sequence[Timing]) -> list[float | None]:
    """Steps a second, from each timing to the next."""
    return [
        share_of(now.step - before.step, now.data + now.compute + now.evaluation + now.saving)
        for before, now in pairwise(timings)
        if before.segment == now.segment
    ]


def draw_trends(facts: Facts, width: int, height: int) -> list[Line]:
    """As many as fit, the most telling first."""
    trends, down = _trends(facts), 2 if height >= 2 * _LEAST_HEIGHT else 1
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
            _Trend(f"GPU {first.index}", "curve0", [share_of(gpu.percent, 100) for gpu in own]),
            _Trend("GPU memory", "curve2", [share_of(gpu.memory_used, gpu.memory_total) for gpu in own]),
        ]
    return [
        *trends,
        _Trend("CPU", "curve0", [share_of(reading.cpu_percent, 100) for reading in readings]),
        _Trend("data wait", "curve1", [share_of(each.data, each.data + each.compute) for each in timings]),
        _Trend("memory", "curve2", [share_of(each.memory_used, each.memory_total) for each in readings]),
    ]


def _draw(trend: _Trend, width: int, height: int) -> list[Line]:
    """From 0 up, a cell for each reading, the newest at the right. Missing ones leave a gap."""
    canvas = Canvas(max(width - 4, 1), max(height - 2, 1))
    shown = trend.values[-canvas.width :]
    top = 1.0 if trend.is_share else round_up(max(filter(None, shown), default=1.0), _TOPS)
    if shown:
        tops = (np.array(shown, float) / top).repeat(DOTS_ACROSS).clip(0, 1) * canvas.top
        canvas.area(np.arange(-len(tops), 0.0) + canvas.width * DOTS_ACROSS, tops, trend.role)
    spell = "{:.0%}".format if trend.is_share else three_digits
    latest = MISSING if not shown or shown[-1] is None else [Span(spell(shown[-1]))]
    foot = [Span(f"0 to {'100%' if trend.is_share else f'{top:,g}'}", "muted")]
    return box(trend.title, canvas.rows(), width, height, caption=latest, foot=foot)
