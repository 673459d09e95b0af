"""Limits and ticks that people can read."""

import math
from typing import NamedTuple

import numpy as np

from tui_trainer.dashboard.data.series import Floats

_SMALLEST = 1e-290
_OVERHANG = 0.375  # rows, from the middle of a row to its outer dots
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)

Tick = tuple[float, str]


class Scale(NamedTuple):
    """A y axis. On a log scale its limits and ticks are exponents."""

    low: float
    high: float
    ticks: list[Tick]

    def shares(self, values: Floats) -> Floats:
        """0 at the lower limit and 1 at the upper, and never far beyond."""
        span = self.high - self.low
        return (np.clip(values, self.low - span, self.high + span) - self.low) / span


def round_up(value: float, mantissas: tuple[float, ...] = (1, 2, 5, 10)) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(mantissa * power for mantissa in mantissas if mantissa * power >= value * (1 - 1e-9))


def y_scale(lows: Floats, highs: Floats, rows: int, *, log: bool) -> Scale:
    """For the finite extremes of each column of a chart."""
    low, high = -_without_outliers(-lows, -highs), _without_outliers(highs, lows)
    if high - low <= max(abs(high) * 1e-9, _SMALLEST):
        flat = max(low, high, key=abs) if abs(high) > _SMALLEST else 1.0  # its own value becomes a tick
        if not log and flat == float(f"{flat:.3g}"):
            return _level_scale(flat, max(rows, 2))
        low, high = (low - 0.5, high + 0.5) if log else (min(flat, 0.0), max(flat, 0.0))
    if log:
        return _log_scale(low, high, min(max(rows // 2, 2), 8))
    return _linear_scale(low, high, max(rows, 2))


def _level_scale(value: float, rows: int) -> Scale:
    """For a round constant, such as a rate without a schedule. A nearby label would pass for its value."""
    overhang = _OVERHANG * abs(value) / (rows - 1)
    ticks = sorted([(0.0, "0"), (value, _label(value, abs(value)))])
    return Scale(ticks[0][0] - overhang, ticks[1][0] + overhang, ticks)


def _linear_scale(low: float, high: float, rows: int) -> Scale:
    """The closest fit with round ticks that lie in the middle of their rows, and so evenly apart."""
    power = 10.0 ** math.floor(math.log10((high - low) / rows))
    spacings = range(1 + (rows > 4) + (rows > 16), min(max(rows // 2, 1), 5) + 1)
    steps = [mantissa * power for mantissa in (1, 2, 2.5, 5, 10, 20, 25, 50, 100, 200)]
    for row_height, step in sorted((step / spacing, step) for step in steps for spacing in spacings):
        overhang = _OVERHANG * row_height
        bottom = math.floor((low + overhang) / row_height) * row_height
        top = bottom + (rows - 1) * row_height
        if top + overhang >= high and (len(_multiples(bottom, top, step)) > 1):
            break
    ticks = _ticks(bottom, min(top, high + step * 0.999), step)
    return Scale(bottom - overhang, top + overhang, ticks)


def _without_outliers(highs: Floats, lows: Floats) -> float:
    """The largest value, leaving out a few that lie far beyond the range of all the others."""
    if len(highs) < 3:
        return float(highs.max())
    few = max(1, len(highs) // 25)
    ordered = np.sort(highs)
    usual = ordered[-1 - few]
    spread = max(usual - np.sort(lows)[few], 0.0) or abs(usual) or math.inf
    reach = usual + spread * (5 if len(highs) >= 25 else 50)
    return float(ordered[ordered <= reach][-1])


def _log_scale(low: float, high: float, count: int) -> Scale:
    grain = min(round_up((high - low) / 20), 0.1)  # limits that move in jumps leave most of a chart as it was
    low, high = math.floor(low / grain) * grain, math.ceil(high / grain) * grain
    if high - low < 0.75 or (high - low < 1 and count > 5):
        step = round_up((10**high - 10**low) / (count + 1))
        ticks = [(math.log10(value), label) for value, label in _ticks(10**low, 10**high, step)]
        return Scale(low, high, ticks)
    stride = math.ceil((high - low) / (count + 1))
    mantissas: tuple[int, ...]
    mantissas = (1, 2, 5) if (high - low) * 3 <= count + 2 else (1, 3) if high - low < count / 2 + 1 else (1,)
    mantissas = (1, 2, 3, 5, 7) if (high - low) * 5 <= count else mantissas
    ticks = [
        (exponent + math.log10(mantissa), _label(mantissa * 10.0**exponent, 10.0**exponent))
        for exponent in range(math.floor(low), math.ceil(high) + 1)
        for mantissa in mantissas
        if exponent % stride == 0 and low <= exponent + math.log10(mantissa) <= high
    ]
    return Scale(low, high, ticks)


def x_ticks(low: float, high: float, width: int, axis: str) -> list[Tick]:
    wanted = (high - low) / max(width // 9, 2)
    if axis == "time":
        step = next((step for step in _TIME_STEPS if step >= wanted), 86400 * round_up(wanted / 86400))
        step = round_up(wanted) if wanted < 0.5 else step
        return [(value, _clock(value)) for value in _multiples(low, high, step)]
    step = round_up(max(wanted, 1) if axis == "step" else wanted)
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if step >= unit / 10 and high >= 2 * unit:
            return [(at, f"{at / unit:.12g}{suffix}" if at else "0") for at in _multiples(low, high, step)]
    return [(value, f"{value:,.12g}") for value in _multiples(low, high, step)]


def _multiples(low: float, high: float, step: float) -> list[float]:
    return [index * step for index in range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)]


def _ticks(low: float, high: float, step: float) -> list[Tick]:
    largest = max(abs(low), abs(high))
    return [(value, _label(value, step, largest)) for value in _multiples(low, high, step)]


def _label(value: float, step: float, largest: float | None = None) -> str:
    """With just the digits that tell it from the next tick."""
    if value == 0:
        return "0"
    digits, _, exponent = f"{step:.3e}".partition("e")
    decimals = len(digits.rstrip("0")) - 2 - int(exponent)
    if 0.01 <= (largest or abs(value)) < 1e5:
        return f"{value:.{max(decimals, 0)}f}"
    mantissa, _, exponent = f"{value:.11e}".partition("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def _clock(seconds: float) -> str:
    parts = []
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        count, seconds = divmod(seconds, size)
        parts.append(f"{count:.0f}{unit}" if count else "")
    return "".join(parts) + (f"{seconds:.4g}s" if seconds else "") or "0"
