"""Turns histories into the curves of a chart, as the user has chosen to see them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tui_trainer.dashboard.chart.draw import Chart, Curve
from tui_trainer.dashboard.chart.scale import round_up
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import FIRST, HIGH, LAST, LOW, Floats, buckets_of
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.theme import CURVE_COLOURS, overlay_role
from tui_trainer.run.events import Plan
from tui_trainer.run.names import is_rate, metric_of, split_of
from tui_trainer.run.text import spell

AXES = ("step", "epoch", "time")
SMOOTHING = {"light": 2, "medium": 5, "heavy": 12, "off": 0}
_FAR = 1e13
_MOST_SAVES = 12


class XAxis:
    """Converts between a run's steps and the units of an x axis."""

    def __init__(self, history: History, axis: str) -> None:
        steps, units, slope = np.empty(0), np.empty(0), 1.0
        if axis == "time":
            steps, units = history.seconds.buckets[[LAST, HIGH]]
        elif axis == "epoch":
            rows = list(history.facts.epochs)
            ended = [row for row in (*rows[: -1 : len(rows) // 256 + 1], *rows[-1:]) if row.complete]
            steps, units = np.array([[row.step for row in ended], [row.epoch for row in ended]], float)
            plan = history.facts.latest(Plan)
            slope = 1 / ((plan and plan.steps_per_epoch) or history.last_step + 1)
        steps, units = np.append(0.0, steps), np.maximum.accumulate(np.append(0.0, units))
        slope = units[-1] / steps[-1] if units[-1] > 0 and steps[-1] > 0 else slope
        self._steps = np.append(steps, steps[-1] + _FAR)
        self._units = np.append(units, units[-1] + _FAR * slope)

    def at(self, step: float) -> float:
        return float(np.interp(step, self._steps, self._units))

    def step_at(self, x: float) -> int:
        return round(float(np.interp(x, self._units, self._steps)))

    def placed(self, buckets: Floats) -> Floats:
        moved = buckets.copy()
        moved[: LAST + 1] = np.interp(buckets[: LAST + 1], self._steps, self._units)
        return moved


def is_log(session: Session, metric: str) -> bool:
    """Unless chosen: for a loss that is never negative, whose late progress a linear scale would hide."""
    if metric in session.options.log or metric != "loss":
        return session.options.log.get(metric, False)
    buckets = session.history.buckets(session.history.own_name("train/loss") or "")
    return bool((buckets[HIGH] > 0).any() and not (buckets[LOW] < 0).any())


def build_chart(session: Session, title: str, *names: str, detail: Mapping[History, Floats] = {}) -> Chart:
    """The named curves of our run, and of each overlaid run the most telling of them."""
    history, options = session.history, session.options
    x_axis = XAxis(history, options.axis)

    def curve_of(source: History, name: str, axis: XAxis, role: str, label: str) -> Curve:
        buckets = axis.placed(detail.get(source, source.buckets(name)))
        is_exact = is_rate(source.meaning(name)) or name in source.evaluated
        return Curve(buckets, role, label, kind="exact" if is_exact else "noisy")

    curves = [
        Curve(x_axis.placed(line[name]), "abandoned", kind="abandoned")
        for line in history.abandoned
        for name in names
        if name in line and line[name].size
    ]
    splits = [split_of(history.meaning(name)) for name in names]
    labels = splits if len(set(splits)) == len(names) else names
    for index, name in enumerate(names):
        label = labels[index] if len(names) > 1 else session.label if session.overlays else ""
        role = f"curve{index % CURVE_COLOURS}"
        if len(names) == 1 and name in history.evaluated and not session.overlays:
            role = "curve1"
        value = spell(name, session.status.metrics[name]) if name in session.status.metrics else ""
        curves.append(replace(curve_of(history, name, x_axis, role, label), value=value))
    for index, overlay in enumerate(session.overlays):
        theirs = overlay.history
        if known := list(filter(None, (theirs.own_name(name) for name in names))):
            name = next((name for name in known if name in theirs.evaluated), known[0])
            curve = curve_of(theirs, name, XAxis(theirs, options.axis), overlay_role(index), overlay.label)
            curves.append(replace(curve, overlaid=True))
    x_range, marks = whole_range(session, options.axis, *names), _marks(history, x_axis)
    log = bool(names) and is_log(session, metric_of(history.meaning(names[0])))
    return Chart(title, curves, x_range, options.axis, marks, log, SMOOTHING[options.smoothing])


def _marks(history: History, x_axis: XAxis) -> dict[str, Floats]:
    """Frequent saves would fill the axis, so then only those still on disk are marked."""
    marks = {kind: series.buckets for kind, series in history.marks.items()}
    if "save" in marks and marks["save"].shape[1] > _MOST_SAVES:
        kept = np.array(sorted(history.facts.checkpoints), float)
        marks["save"] = buckets_of(kept, kept)
    return {kind: x_axis.placed(buckets)[FIRST] for kind, buckets in marks.items()}


def whole_range(session: Session, axis: str, *names: str) -> tuple[float, float]:
    """While a run grows the axis grows in jumps, so that between them only the end of a curve is sent."""
    end = 0.0
    for history in session.histories:
        abandoned = (one[LAST, -1] for line in history.abandoned for one in line.values() if one.size)
        last = history.end_of(*(history.own_name(name) or name for name in names))
        end = max(end, XAxis(history, axis).at(max(last, *abandoned, 1)))
    if not session.status.live:
        return 0.0, end or 1.0
    roomy = round_up(end or 1.0, (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10))
    total = session.status.total_steps
    planned = XAxis(session.history, axis).at(total) if total and axis != "time" else 0.0
    return 0.0, planned if end <= planned < roomy else roomy
