"""Numbers, events and users' text, spelled for people."""

import math
import re
import time
from collections.abc import Collection, Mapping
from itertools import accumulate

from rich.cells import cell_len

from tui_trainer.errors import Refusal
from tui_trainer.run import events, stacks
from tui_trainer.run.events import Event, Level
from tui_trainer.run.names import by_importance, is_rate

WIDTH_IN_A_FILE = 200  # of a line of figures where no terminal sets one

_PACE_FROM_WIDTH = 100  # a narrower terminal has it in its progress bar alone
_BREAKS = {ord(letter): ascii(letter)[1:-1] for letter in "\n\t\u2028\u2029"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Show control characters as escapes, so that they cannot act on a terminal. Keeps tabs and newlines."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if not 1e-3 <= abs(value) < 1e6:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{mantissa}e{int(exponent)}"
    return f"{value:.0f}" if abs(value) >= 999.95 else f"{value:#.4g}"


def rate(value: float | None) -> str:
    """A learning rate, without trailing zeros."""
    return "-" if value is None else re.sub(r"e([+-])0", r"e\1", f"{value:.3g}")


def spell(name: str, value: float | None) -> str:
    return rate(value) if is_rate(name) else number(value)


def figures(values: Mapping[str, float], width: float = math.inf, monitor: str | None = None) -> str:
    """If they do not all fit, the most important ones that do, and at least one."""
    parts = {name: f"{name} {spell(name, value)}" for name, value in values.items()}
    if len(parts) < 2 or cells("  ".join(parts.values())) <= width:
        return "  ".join(parts.values())
    first, *others = (parts[name] for name in by_importance(values, monitor))
    for index, part in enumerate(others):
        if cells(f"{first}  {part}  +{len(others) - index - 1}") > width:
            return f"{first}  +{len(others) - index}"
        first += f"  {part}"
    return first


def speed(samples_per_second: float | None, tokens_per_second: float | None) -> str:
    if tokens_per_second:
        return f"{three_digits(tokens_per_second)} tokens/s"
    return "" if samples_per_second is None else f"{three_digits(samples_per_second)} samples/s"


def three_digits(speed: float) -> str:
    """Further ones only flicker."""
    return f"{float(f'{speed:.3g}'):,.0f}" if speed >= 100 else f"{speed:.3g}"


def cells(text: str) -> int:
    """Its width on a terminal, once it is printable."""
    return cell_len(printable(text))


def cropped(text: str, width: float) -> str:
    if cells(text) <= width:
        return text
    kept = sum(end <= width - 3 for end in accumulate(map(cells, text[: max(int(width), 0)])))
    return f"{text[:kept]}..."


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "-"
    minutes, whole_seconds = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {whole_seconds:02d}s" if minutes else f"{whole_seconds}s"


def moment(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 2}f} ms"


def operation_rows(profile: events.Profiled) -> list[tuple[str, str, str, str]]:
    """Each one's share, time and calls a step, and name."""
    return [
        (
            f"{one.seconds / (profile.seconds or 1):.1%}",
            moment(one.seconds / profile.steps),
            three_digits(one.calls / profile.steps),
            one.name,
        )
        for one in profile.operations
    ]


def profile_table(profile: events.Profiled) -> str:
    rows = [
        ("share", "a step", "calls", f"operation, by its own {profile.on} time"),
        *operation_rows(profile),
    ]
    return "\n".join("{:>6}  {:>9}  {:>6}  {}".format(*row) for row in rows)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def some_of(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(map(str, list(names)[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def of_turn(turn: str | None) -> str:
    """To follow a step's number."""
    return "" if turn is None else f", turn {turn}"


def timestamp(event: Event) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))


def describe(event: Event, width: float = math.inf, monitor: str | None = None) -> tuple[Level, str] | None:
    """What the log and the console say about an event, if anything. Figures and samples fit `width`."""

    def row(start: str, values: Mapping[str, float], *ends: str) -> tuple[Level, str]:
        end = "".join(f"  {words}" for words in ends if words)
        return "info", f"{start}  {figures(values, width - len(start + end) - 2, monitor)}{end}"

    match event:
        case events.Message():
            return event.level, event.text
        case events.Alert(text=str(words)):
            return "warning", words
        case events.Stacks(stacks=[]):
            return "info", "the stall is over"
        case events.Stacks():
            title = "where it is stuck:" if event.stalled else "the last that is known:"
            return "warning", "\n".join([title, *stacks.report(event.stacks)])
        case events.Answered():
            return "info" if event.ok else "warning", f"{event.command} ({event.source}): {event.text}"
        case events.Profiled():
            return "info", f"the costliest operations:\n{profile_table(event)}"
        case events.EpochEnded():
            part = "" if event.complete else " (part)"
            return row(f"epoch {event.epoch}{part}  step {event.step}", event.values)
        case events.Evaluated(cause="start" | "test"):
            return row(f"step {event.step}", event.values)
        case events.Scored():
            pace = (
                speed(event.samples_per_second, event.tokens_per_second) if width >= _PACE_FROM_WIDTH else ""
            )
            # As wide either way, so that all rows have the same figures.
            level, words = row(f"step {event.step}", event.values, pace, "best" if event.best else "    ")
            return level, words.rstrip()
        case events.Sample():  # on one line, so that no text can pass for a line of ours
            line = f"step {event.step}  {event.name}: {event.text[:WIDTH_IN_A_FILE]}"
            return "info", cropped(line.translate(_BREAKS), min(width, WIDTH_IN_A_FILE))
        case events.Skipped() if event.cause != "overflow":
            return "warning", f"step {event.step}{of_turn(event.turn)} skipped: {_SKIP_CAUSES[event.cause]}"
        case events.NonFinite(in_a_row=1):
            return "warning", f"step {event.step}: {_SKIP_CAUSES[event.cause]}"
        case events.Spike():
            loss, typical = number(event.loss), number(event.typical)
            return (
                "warning",
                f"step {event.step}{of_turn(event.turn)}: the loss spiked to {loss}, from about {typical}",
            )
        case events.Diagnosed():
            return "warning", event.text
        case events.StateChanged(exit_code=Refusal.exit_code):
            return "error", event.reason
        case events.StateChanged() if event.exit_code is not None:
            level = "error" if event.state in ("failed", "diverged") else "info"
            return level, f"{event.state} at step {event.step}: {event.reason}"
    return None


class Narrator:
    """Describes a launch's events in order, for a console."""

    def __init__(self) -> None:
        self._monitor: str | None = None
        self._requested: Mapping[str, float] = {}  # the evaluation that was last asked for

    def describe(self, event: Event, width: int = WIDTH_IN_A_FILE) -> tuple[Level, str] | None:
        match event:
            case events.Plan():
                self._monitor = event.monitor
            case events.Evaluated(cause="request"):
                self._requested = event.values
            case events.Answered(command="eval", ok=True) if self._requested:
                start = f"eval ({event.source}): "
                return "info", start + figures(self._requested, width - len(start), self._monitor)
        return describe(event, width, self._monitor)


_SKIP_CAUSES = {
    "loss": "its loss is not finite",
    "gradient": "its gradient is not finite",
    "norm": "its gradient norm is above nan.max_grad_norm",
}
