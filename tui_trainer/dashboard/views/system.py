"""The training host: where a step's time goes, its GPUs, CPU, memory and disk, and the ranks."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Container

from tui_trainer.dashboard.lines import Line, Span, box, fit, meter, wrapped
from tui_trainer.dashboard.views.base import View, set_height
from tui_trainer.dashboard.views.trends import MISSING, draw_trends, share_of, speeds
from tui_trainer.dashboard.views.vitals import loader_share
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.run.events import GpuReading, Ranks, System, Timing
from tui_trainer.run.text import plural, size

_PHASES = {"data": "curve1", "compute": "curve0", "evaluation": "curve2", "saving": "curve3"}
_RECENT_TIMINGS = 10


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
        timings = list(self.session.history.facts.timings)[-_RECENT_TIMINGS:]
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
        return lines + wrapped(_hint(timings, seconds, total), width, "warning")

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


def _hint(timings: Sequence[Timing], seconds: dict[str, float], total: float) -> str:
    if share := loader_share(timings):
        return f"The loader is the bottleneck: steps wait {share:.0%} of their time. Try more data.workers."
    if seconds["saving"] > 0.2 * total:
        return "Saving takes much of the time. Save less often."
    return ""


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
