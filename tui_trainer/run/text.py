"""Numbers, events and users' text, spelled for people."""

import math
import re
import time
from collections.abc import Collection, Mapping

from tui_trainer.errors import Refusal
from tui_trainer.run import events
from tui_trainer.run.events import Event, Level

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


def figures(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {(rate if name == 'lr' else number)(value)}" for name, value in values.items())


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


def timestamp(event: Event) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))


def describe(event: Event) -> tuple[Level, str] | None:
    """What the log and the console say about an event, if anything."""
    match event:
        case events.Message():
            return event.level, event.text
        case events.Alert(text=str(words)):
            return "warning", words
        case events.Answered():
            return "info" if event.ok else "warning", f"{event.command} ({event.source}): {event.text}"
        case events.EpochEnded():
            part = "" if event.complete else " (part)"
            return "info", f"epoch {event.epoch}{part}  step {event.step}  {figures(event.values)}"
        case events.Evaluated(cause="start" | "test"):
            return "info", f"step {event.step}  {figures(event.values)}"
        case events.Skipped() if event.cause != "overflow":
            return "warning", f"step {event.step} skipped: {_SKIP_CAUSES[event.cause]}"
        case events.Spike():
            loss, typical = number(event.loss), number(event.typical)
            return "warning", f"step {event.step}: the loss spiked to {loss}, from about {typical}"
        case events.Diagnosed():
            return "warning", event.text
        case events.StateChanged(exit_code=Refusal.exit_code):
            return "error", event.reason
        case events.StateChanged() if event.exit_code is not None:
            level: Level = "error" if event.state in ("failed", "diverged") else "info"
            return level, f"{event.state} at step {event.step}: {event.reason}"
    return None


_SKIP_CAUSES = {
    "loss": "its loss is not finite",
    "gradient": "its gradient is not finite",
    "norm": "its gradient norm is above nan.max_grad_norm",
}
