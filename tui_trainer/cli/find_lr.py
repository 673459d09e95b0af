"""`find-lr`: a range test, as a chart and a suggestion. It leaves nothing behind."""

import contextlib
import math
import shutil
from collections.abc import Sequence

import numpy as np
from rich.console import Console
from rich.segment import Segment, Segments
from textual.color import Color

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.output import complain, show, tracked
from tui_trainer.config import Config, load_config
from tui_trainer.dashboard.chart.draw import Chart, Curve, Ink, draw_chart
from tui_trainer.dashboard.data.series import buckets_of
from tui_trainer.dashboard.theme import TERMINAL, AsciiFilter, style_of
from tui_trainer.engine.range_test import Point, Suggestion, smoothed, suggest, sweep
from tui_trainer.errors import Refusal
from tui_trainer.launch.scratch import scratch_job, trial
from tui_trainer.run import text
from tui_trainer.run.outcome import FAILED

_FEWEST_STEPS = 10
_OTHER_RATE_KEYS = ("scheduler.max_lr", "optimizer.learning_rate")
_HEIGHT, _WIDTHS = 18, (40, 110)


def find_lr_command(words: Sequence[str], *, low: float, high: float, steps: int, ascii_only: bool) -> int:
    if not 0 < low < high < math.inf:
        raise Refusal(f"--min must be above 0 and below a finite --max, not {low:g} and {high:g}")
    if steps < _FEWEST_STEPS:
        raise Refusal(f"--steps must be at least {_FEWEST_STEPS}, not {steps}")
    config = load_config(*split_words(words, needs_file=True))
    with trial(config, complain) as transcript, scratch_job(config, transcript) as job:
        points = list(tracked(sweep(job, low, high, steps), "raising the rate", steps))
    if len(points) < 2:
        complain("error: the steps were skipped from the start; tui-trainer check tells why")
        return FAILED
    suggestion = suggest(points)
    _draw(points, suggestion, ascii_only)
    if suggestion is None:
        complain("error: the loss did not fall at any of these rates; try more --steps, or another range")
        return FAILED
    show(_advice(config, suggestion))
    return 0


def _advice(config: Config, suggestion: Suggestion) -> str:
    lowest, rate = suggestion.lowest, text.rate(suggestion.rate)
    key = next((key for key in _OTHER_RATE_KEYS if key in config.flat), "optimizer.lr")
    lines = [f"the loss is lowest, at {text.number(lowest.loss)}, near a rate of {text.rate(lowest.rate)}"]
    if suggestion.at_end:
        lines.append("it was still falling at the end, so a higher --max may find a better rate")
    return "\n".join([*lines, f"suggestion, a tenth of that: {key}={rate}"])


def _draw(points: list[Point], suggestion: Suggestion | None, ascii_only: bool) -> None:
    console = Console()
    ascii_only |= not console.encoding.startswith("utf")
    ink: Ink = (
        "ascii" if ascii_only else "colour" if console.color_system and not console.no_color else "plain"
    )
    width = int(np.clip(shutil.get_terminal_size().columns, *_WIDTHS))
    segments = []
    for line in draw_chart(_chart(points, suggestion), width, _HEIGHT, ink).lines:
        segments += [*(Segment(span.text, style_of(span.role, TERMINAL)) for span in line), Segment.line()]
    if ascii_only:
        segments = AsciiFilter().apply(segments, Color(0, 0, 0))
    with console.capture() as capture:
        console.print(Segments(segments), crop=False, end="")
    with contextlib.suppress(OSError):  # `| head`
        print(capture.get(), end="", flush=True)


def _chart(points: list[Point], suggestion: Suggestion | None) -> Chart:
    """The x axis is the rate's logarithm. What blew up is cut off, or it would flatten the rest."""
    exponents = np.log10([point.rate for point in points])
    losses = np.array([point.loss for point in smoothed(points)])
    ceiling = losses[0] + max(losses[0] - losses.min(), 0.2 * abs(losses[0]))
    beyond = np.flatnonzero((losses > ceiling) & (np.arange(len(losses)) > losses.argmin()))
    shown = slice(beyond[0] + 1 if len(beyond) else None)
    curve = Curve(buckets_of(exponents[shown], np.minimum(losses, ceiling)[shown]), "curve0")
    first, last = float(exponents[0]), float(exponents[-1])
    chart = Chart(
        "training loss by learning rate", [curve], (first, last), x_labels=_rate_labels(first, last)
    )
    if suggestion is not None and first <= (at := math.log10(suggestion.rate)):
        chart.cursor, chart.marks = at, {"rate": np.array([at])}
    return chart


def _rate_labels(first: float, last: float) -> list[tuple[float, str]]:
    multiples = (1,) if last - first >= 3 else (1, 2, 5) if last - first >= 1 else range(1, 10)
    powers = range(math.floor(first), math.floor(last) + 1)
    rates = (multiple * 10.0**power for power in powers for multiple in multiples)
    return [
        (at, text.rate(rate)) for rate in rates if first - 1e-9 <= (at := math.log10(rate)) <= last + 1e-9
    ]
