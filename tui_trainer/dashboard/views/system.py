"""The training host: where a step's time goes, its GPUs, CPU, memory and disk, and the ranks."""

from collections.abc import Sequence

import numpy as np
from textual.app import ComposeResult

from tui_trainer.dashboard.actions import bindings
from tui_trainer.dashboard.chart.canvas import Canvas
from tui_trainer.dashboard.chart.plot import DOTS_ACROSS
from tui_trainer.dashboard.lines import Line, Span, beside, box, fit, meter, shares, wrapped
from tui_trainer.dashboard.views.base import View, set_height
from tui_trainer.dashboard.views.vitals import loader_share
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, ListKeys, Rows, Table
from tui_trainer.run.events import GpuReading, Ranks, System, Timing
from tui_trainer.run.text import plural, size

_PHASES = {"data": "curve1", "compute": "curve0", "evaluation": "curve2", "saving": "curve3"}
_RECENT_TIMINGS = 10
_MISSING = [Span("not available", "muted")]


class SystemView(ListKeys, View):
    SCOPES = ("list",)
    BINDINGS = bindings(*SCOPES)

    def compose(self) -> ComposeResult:
        self._time = Panel(self._draw_time)
        self._trends = Panel(self._draw_trends)
        self.table = Table(self._host)
        yield from (self._time, self.table, self._trends)

    def prepare(self) -> None:
        width, height = self.size
        time_rows = len(self._time_lines(width - 4)) + 2
        spare = height - time_rows - self._host(width - 4).count - 2
        set_height(self._time, time_rows)
        set_height(self._trends, spare if spare >= 4 and self.session.history.facts.system else 0)

    def _time_lines(self, width: int) -> list[Line]:
        timings = list(self.session.history.facts.timings)[-_RECENT_TIMINGS:]
        seconds = {phase: sum(getattr(timing, phase) for timing in timings) for phase in _PHASES}
        if not (total := sum(seconds.values())) > 0:
            return [[Span("not measured yet", "muted")]]
        lines = [
            [
                Span(phase.ljust(12)),
                *meter(part / total, min(width - 18, 60), _PHASES[phase]),
                Span(f"{part / total:6.0%}", "bold"),
            ]
            for phase, part in seconds.items()
        ]
        return lines + wrapped(_hint(timings, seconds, total), width, "warning")

    def _draw_time(self, width: int, height: int) -> list[Line]:
        return box("where the time goes", self._time_lines(width - 4), width, height)

    def _host(self, width: int) -> Rows:
        facts, status = self.session.history.facts, self.session.status
        rows = _readings(facts.system[-1], min(width // 4, 30)) if facts.system else []
        if (ranks := facts.latest(Ranks)) and len(ranks.ranks) > 1:
            rows += _rank_rows(ranks, min(width // 4, 30))
        caption = [Span(f"{status.device} {status.precision}", "muted")] if status.device else []
        columns = [Column(), Column(need=1), Column(least=12)]
        return Rows(status.host or "host", columns, len(rows), rows.__getitem__, "no readings yet", caption)

    def _draw_trends(self, width: int, height: int) -> list[Line]:
        trends = list(_trends(self.session.history.facts.system).items())
        rows = [trends[:2]] if height < 12 else [trends[: len(trends) // 2], trends[len(trends) // 2 :]]
        lines = []
        for row, rows_high in zip(rows, shares(height, [1] * len(rows)), strict=True):
            parts = zip(row, shares(width, [1] * len(row)), strict=True)
            lines += beside([_trend(title, values, part, rows_high) for (title, values), part in parts])
        return lines


def _trends(readings: Sequence[System]) -> dict[str, list[float | None]]:
    """Shares of 1: the first GPU that the run uses, if any, and the host."""
    trends = {}
    if readings and (first := next((gpu for gpu in readings[-1].gpus if gpu.in_use), None)):
        own = [gpu for reading in readings for gpu in reading.gpus if gpu.index == first.index]
        trends[f"GPU {first.index}"] = [_share(gpu.percent, 100) for gpu in own]
        trends["GPU memory"] = [_share(gpu.memory_used, gpu.memory_total) for gpu in own]
    trends["CPU"] = [_share(reading.cpu_percent, 100) for reading in readings]
    trends["memory"] = [_share(reading.memory_used, reading.memory_total) for reading in readings]
    return trends


def _hint(timings: Sequence[Timing], seconds: dict[str, float], total: float) -> str:
    if share := loader_share(timings):
        return f"The loader is the bottleneck: steps wait {share:.0%} of their time. Try more data.workers."
    if seconds["saving"] > 0.2 * total:
        return "Saving takes much of the time. Save less often."
    return ""


def _share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole and 0 <= part / whole < 1e6 else None


def _row(label: str, share: float | None, text: str, width: int, *, tight: float = 0.9) -> list[Line]:
    if share is None:
        return [[Span(label)], fit([], width), [Span(text)] if text else _MISSING]
    return [[Span(label)], meter(share, width, "bad" if share > tight else "accent"), [Span(text)]]


def _of(part: int | None, whole: int | None) -> str:
    return "" if part is None else f"{size(part)} of {size(whole)}"


def _readings(system: System, width: int) -> list[list[Line]]:
    cpu = "" if system.cpu_percent is None else f"{system.cpu_percent:.0f}%"
    cpu += f" of {plural(system.cpu_count, 'core')}" if cpu and system.cpu_count else ""
    memory = _of(system.memory_used, system.memory_total)
    memory += f", this run {size(system.process_memory)}" if memory and system.process_memory else ""
    free = _share(system.disk_free, system.disk_total)
    disk = "" if system.disk_free is None else f"{size(system.disk_free)} free"
    gpus = [
        row for gpu in sorted(system.gpus, key=lambda gpu: not gpu.in_use) for row in _gpu_rows(gpu, width)
    ]
    return [
        _row("CPU", _share(system.cpu_percent, 100), cpu, width, tight=2),
        _row("memory", _share(system.memory_used, system.memory_total), memory, width),
        _row("disk", None if free is None else 1 - free, disk, width, tight=0.95),
        *(gpus or [_row("GPU", None, "", width)]),
    ]


def _gpu_rows(gpu: GpuReading, width: int) -> list[list[Line]]:
    def reading(value: float | None, unit: str) -> str:
        return f"{'-' if value is None else f'{value:.0f}'}{unit}"

    power = reading(gpu.watts, " W") + (f" of {gpu.watts_limit:.0f}" if gpu.watts_limit else "")
    text = f"{reading(gpu.percent, '%')}, {reading(gpu.celsius, '°C')}, {power}"
    use = _row(f"GPU {gpu.index}", _share(gpu.percent, 100), text, width, tight=2)
    use[2] = [*use[2], Span(f"  {gpu.name}" + ("" if gpu.in_use else ", not this run's"), "muted")]
    memory = _row(
        "  memory",
        _share(gpu.memory_used, gpu.memory_total),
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
        rows.append(_row(f"rank {rank.rank}", _share(rank.samples_per_second, fastest), text, width, tight=2))
        rows[-1][2] = [*rows[-1][2], Span(f"  {rank.host}", "muted")]
    return rows


def _trend(title: str, values: Sequence[float | None], width: int, height: int) -> list[Line]:
    """Recent readings from 0 to 100%, a cell each, the newest at the right. Missing ones leave a gap."""
    canvas = Canvas(max(width - 4, 1), height - 2)
    if shown := list(values[-canvas.width :]):
        tops = np.array(shown, float).repeat(DOTS_ACROSS).clip(0, 1) * canvas.top
        x = np.arange(-len(tops), 0.0) + canvas.width * DOTS_ACROSS
        canvas.area(x, tops, "curve2" if "memory" in title else "curve0")
    latest = _MISSING if not values or values[-1] is None else [Span(f"{values[-1]:.0%}")]
    return box(title, canvas.rows(), width, height, caption=latest, foot=[Span("now", "muted")])
