"""The last minutes of the host's readings and of the run's speed, as filled charts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tui_trainer.dashboard.chart.canvas import DOTS_ACROSS, Canvas
from tui_trainer.dashboard.chart.scale import round_up
from tui_trainer.dashboard.data.facts import Facts
from tui_trainer.dashboard.lines import Line, Span, beside, box, shares
from tui_trainer.dashboard.views.vitals import three_digits
from tui_trainer.run.events import Timing

MISSING = [Span("not available", "muted")]

_LEAST_WIDTH, _LEAST_HEIGHT = 26, 6
_TOPS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)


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
