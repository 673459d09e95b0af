"""A whole chart as lines of text: frame, legend, axes, curves and marks."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from tui_trainer.dashboard.chart.canvas import DOTS_ACROSS, Canvas
from tui_trainer.dashboard.chart.scale import Scale, Tick, x_ticks, y_scale
from tui_trainer.dashboard.data.series import COUNT, FIRST, HIGH, LAST, LOW, NON_FINITE, TOTAL, Floats, merged
from tui_trainer.dashboard.lines import Line, Span, box, edge, first_fitting, gap, joined, muted, note, tail

# By rising weight: of several in one cell, the last shows.
MARKS = {
    "save": Span("┴", "frame"),
    "resume": Span("▶", "good"),
    "rate": Span("◆", "curve2"),
    "spike": Span("!", "warning"),
    "nan": Span("✗", "bad"),
    "rewind": Span("◀", "warning"),
}
_MARKERS = "*o+x#%@&"
_BEHIND = ("abandoned", "faint")  # of the two, only a faint curve has a say in the scale
_GUTTER = 4  # the least room for y labels, so that they seldom move the plot

Ink = Literal["colour", "plain", "ascii"]  # without colours, markers tell the curves apart


@dataclass(frozen=True)
class Curve:
    buckets: Floats  # with `FIRST` and `LAST` in the units of the x axis
    role: str
    label: str = ""
    value: str = ""  # the latest, for the legend
    kind: Literal["noisy", "exact", "abandoned", "faint", "dots"] = "exact"
    overlaid: bool = False  # another run's, which must not hide ours
    mark: str = "•"  # of each of its dots


@dataclass
class Chart:
    title: str
    curves: list[Curve]
    x_range: tuple[float, float]
    axis: str = "step"
    marks: dict[str, Floats] = field(default_factory=dict)
    log: bool = False
    smoothing: int = 0  # points to either side
    cursor: float | None = None
    frame: str = "frame"
    empty: str = "no values yet"
    x_labels: list[Tick] | None = None  # in place of round numbers


class Drawing(NamedTuple):
    lines: list[Line]
    left: int = 0  # the columns of the plot itself
    width: int = 1


def draw_chart(chart: Chart, width: int, height: int, ink: Ink = "colour") -> Drawing:
    has_axis = height >= 12
    rows = height - 2 - has_axis
    rough = [_columns(curve, chart, width * DOTS_ACROSS) for curve in chart.curves]
    if rows < 1 or width < 16 or not any(columns.size for columns in rough):
        body = note(_why_empty(chart), width - 4, height - 2)
        return Drawing(box(chart.title, body, width, height, role=chart.frame))
    # An abandoned line has often blown up, so it has a say in the scale only where there is no other.
    pairs = zip(chart.curves, rough, strict=True)
    surviving = [columns for curve, columns in pairs if curve.kind != "abandoned" and columns.size]
    _, lows, highs, _ = np.hstack(surviving or rough)
    scale = y_scale(lows, highs, rows, log=chart.log)
    gutter = min(max(_GUTTER, *(len(label) for _, label in scale.ticks), 0), width - 10)
    canvas = Canvas(width - gutter - 4, rows)
    _paint(canvas, chart, scale, ink)
    marks = _marks(chart, canvas.width)
    heights = scale.shares(np.array([at for at, _ in scale.ticks])).clip(0, 1) * canvas.top
    labels = dict(zip(canvas.rows_of(heights), (text for _, text in scale.ticks), strict=True))
    side = Span("│", chart.frame)
    lines = [_top(chart, width, ink)]
    for index, row in enumerate(canvas.rows()):
        label = muted(tail(labels.get(index, ""), gutter).rjust(gutter + 1) + " ")
        lines.append([side, label, *row, side])
    if has_axis:
        axis = [marks.get(column, Span("─", "frame")) for column in range(canvas.width)]
        lines.append([side, gap(gutter + 2), *axis, side])
    lines.append(_bottom(chart, gutter + 3, canvas.width, {} if has_axis else marks))
    return Drawing(lines, gutter + 3, canvas.width)


def _why_empty(chart: Chart) -> str:
    if not any(curve.buckets.size for curve in chart.curves):
        return chart.empty
    if not any(curve.buckets[COUNT].any() for curve in chart.curves):
        return "no finite values"
    return "no values above 0 for a log scale" if chart.log else "no values here"


def _dots(x: Floats, chart: Chart, dots: int) -> Floats:
    first, last = chart.x_range
    return ((x - first) / (last - first) * (dots - 1)).round()


def _columns(curve: Curve, chart: Chart, dots: int) -> Floats:
    """A point for each column of dots that the curve has values in. The rows are x, low, high and mean."""
    buckets = curve.buckets[:, curve.buckets[HIGH] > (0 if chart.log else -np.inf)]
    if curve.kind == "dots":
        heights = np.log10(buckets[HIGH]) if chart.log else buckets[HIGH]
        return np.array([_dots(buckets[FIRST], chart, dots), heights, heights, heights])
    # One point beyond each end is kept, for the line that leads out of the picture.
    x = _dots((buckets[FIRST] + buckets[LAST]) / 2, chart, dots)
    near = slice(max(int(x.searchsorted(0)) - 1, 0), int(x.searchsorted(dots)) + 1)
    buckets, x = merged(buckets[:, near], x[near]), np.unique(x[near])
    values = np.array([buckets[LOW], buckets[HIGH], buckets[TOTAL] / buckets[COUNT]])
    if len(x) != values.shape[1] or not len(x) or x[0] >= dots or x[-1] < 0:
        return np.empty((4, 0))
    if chart.log:
        values = np.log10(np.maximum(values, max(values[values > 0].min(), 1e-300)))
    if x[0] < 0 or x[-1] >= dots:
        inside = np.unique(x.clip(0, dots - 1))
        x, values = inside, np.array([np.interp(inside, x, row) for row in values])
    return np.vstack((x, values))


def _paint(canvas: Canvas, chart: Chart, scale: Scale, ink: Ink) -> None:
    """In three coats: what is faint, the curves, and arrows where a curve leaves the scale."""
    dots = canvas.width * DOTS_ACROSS
    placed = []
    for curve, marker in zip(chart.curves, _markers(chart, ink), strict=True):
        if (columns := _columns(curve, chart, dots)).size:
            placed.append((curve, marker, columns[0], scale.shares(columns[1:])))
    placed.sort(key=lambda entry: not entry[0].overlaid)
    for curve, marker, x, shares in placed:
        low, high, mean = shares.clip(0, 1) * canvas.top
        if curve.kind == "abandoned":
            x, mean = _smoothed(x, shares[2] * canvas.top, chart.smoothing if len(x) > x[-1] - x[0] else 0)
            canvas.band(x, mean, mean, curve.role, marker)  # unlike a line, it may leave the picture
        elif curve.kind == "faint":
            canvas.line(
                *_smoothed(x, mean, chart.smoothing if len(x) > x[-1] - x[0] else 0), curve.role, marker
            )
        elif curve.kind == "noisy" and chart.smoothing:
            faint = "raw" if curve.role == "curve0" else "frame"
            canvas.band(x, low, high, faint, "." if ink == "ascii" else "")
    canvas.set_back()
    placed = [entry for entry in placed if entry[0].kind not in _BEHIND]
    for curve, marker, x, shares in placed:
        low, high, mean = shares.clip(0, 1) * canvas.top
        if curve.kind == "dots":
            canvas.symbols(x, mean, curve.mark, curve.role)
        elif len(x) == 1:
            canvas.symbols(x, mean, marker or "●", curve.role)
        elif curve.kind == "noisy" and chart.smoothing:
            canvas.line(*_smoothed(x, mean, chart.smoothing), curve.role, marker)
        elif (high - low).max() >= 1:
            canvas.band(x, low, high, curve.role, marker)
        else:
            canvas.line(x, mean, curve.role, marker)
    for curve, _, x, (low, high, _) in placed:
        canvas.symbols(x[high > 1.001], canvas.top, "▲", curve.role)
        canvas.symbols(x[low < -0.001], 0, "▼", curve.role)
    if chart.cursor is not None:
        canvas.rule(int(_dots(np.array(chart.cursor), chart, dots).clip(0, dots - 1)) // DOTS_ACROSS, "")


def _smoothed(x: Floats, y: Floats, radius: int) -> tuple[Floats, Floats]:
    """A centred mean, which does not lag. It narrows at the start, where a loss falls fastest."""
    index = np.arange(len(y))
    reach = np.minimum(index // 2, min(radius, len(y) // 6))
    start, end = index - reach, np.minimum(index + reach + 1, len(y))
    sums = np.concatenate(([0.0], y.cumsum()))
    wanted = (x % DOTS_ACROSS == 0) | (index == 0) | (index == len(y) - 1) | (len(y) < x[-1] - x[0])
    return x[wanted], ((sums[end] - sums[start]) / (end - start))[wanted]


def _markers(chart: Chart, ink: Ink) -> list[str]:
    markers, count = [], 0
    for curve in chart.curves:
        if curve.kind in _BEHIND:
            markers.append("" if ink == "colour" else ",")
            continue
        dotted = ink == "colour" or (ink == "plain" and count == 0)
        markers.append("" if dotted else _MARKERS[count % len(_MARKERS)])
        count += 1
    return markers


def _top(chart: Chart, width: int, ink: Ink) -> Line:
    """The title, and as much of the legend as fits."""
    scale = " log" if chart.log else ""
    title = [Span(tail(chart.title, width - 6 - len(scale)), "bold"), muted(scale)]
    named = [
        (Span(marker or "━", curve.role), curve)
        for curve, marker in zip(chart.curves, _markers(chart, ink), strict=True)
        if curve.label or curve.value
    ]

    def legend(count: int, *, keys: bool = True, labels: bool = True) -> Line:
        entries = []
        for key, curve in named[:count]:
            label = Span(curve.label if labels else "", curve.role)
            value = Span(curve.value, "" if labels else curve.role)
            entries.append(joined([key if keys and curve.label else "", label, value], gap()))
        return joined(entries, gap(2 if keys else 1))

    shorter = [legend(count, keys=ink != "colour") for count in range(len(named), 0, -1)]
    choices = [legend(len(named)), *shorter[:-1], legend(2, keys=False, labels=False), *shorter[-1:], []]
    room = width - 8 - len(title[0].text + title[1].text)
    return edge("╭╮", title, first_fitting(choices, room), width, chart.frame)


def _marks(chart: Chart, width: int) -> dict[int, Span]:
    surviving = (curve.buckets for curve in chart.curves if curve.kind != "abandoned")
    non_finite = [buckets[FIRST, buckets[NON_FINITE] > 0] for buckets in surviving]
    marks = chart.marks | {"nan": np.concatenate((chart.marks.get("nan", []), *non_finite))}
    cells: dict[int, Span] = {}
    for kind, symbol in MARKS.items():
        columns = _dots(marks.get(kind, np.empty(0)), chart, width * DOTS_ACROSS) // DOTS_ACROSS
        cells |= {int(column): symbol for column in set(columns.tolist()) if 0 <= column < width}
    return cells


def _bottom(chart: Chart, left: int, width: int, marks: dict[int, Span]) -> Line:
    """The frame's lower edge carries the x labels, and the marks of a chart too low for an axis."""
    cells = [Span(symbol, chart.frame) for symbol in "╰" + "─" * (left + width - 1) + "╯"]
    for column, mark in marks.items():
        cells[left + column] = mark
    weighty = {left + column for column, mark in marks.items() if mark is not MARKS["save"]}
    labels = _x_labels(chart, left, width, weighty, width)
    if sum(text != " epoch " for text in labels.values()) < 2:  # marks were in their way
        labels = max(labels, _x_labels(chart, left, width, weighty, 2 * width), key=len)
    for start, text in labels.items():
        cells[start : start + len(text)] = map(muted, text)
    return cells


def _x_labels(chart: Chart, left: int, width: int, marks: set[int], density: int) -> dict[int, str]:
    """By their first column."""
    first, last = chart.x_range
    ticks = x_ticks(first, last, density, chart.axis) if chart.x_labels is None else chart.x_labels
    places = [(left + (at - first) / (last - first) * (width - 0.5), text) for at, text in ticks]
    if chart.axis == "epoch":
        places.insert(0, (0, "epoch"))
    labels, free = {}, 1
    for place, text in places:
        size = len(text) + 2
        for wanted in (int(place) - size // 2, int(place) + 1, int(place) - size):  # a mark pushes it aside
            start = min(max(wanted, 1), left + width - size)
            if start < free:
                break
            if marks.isdisjoint(range(start, start + size)):
                labels[start], free = f" {text} ", start + size
                break
    return labels
