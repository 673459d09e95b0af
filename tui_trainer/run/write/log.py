"""A run's events in words, for `train.log` and the console."""

import time

from tui_trainer.errors import Refusal
from tui_trainer.run import events, text
from tui_trainer.run.events import Event, Level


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
            return "info", f"epoch {event.epoch}{part}  step {event.step}  {text.figures(event.values)}"
        case events.Evaluated(cause="start" | "test"):
            return "info", f"step {event.step}  {text.figures(event.values)}"
        case events.Skipped() if event.cause != "overflow":
            return "warning", f"step {event.step} skipped: {_SKIP_CAUSES[event.cause]}"
        case events.Spike():
            loss, typical = text.number(event.loss), text.number(event.typical)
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
