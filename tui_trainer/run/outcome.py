"""How a launch ended, and the exit code that says so."""

import signal
from typing import NamedTuple

from tui_trainer.run.events import State

FAILED, DIVERGED, LEFT = 1, 3, 75
STOPPED_BY = "stopped by"  # begins the reason of a run that a `stop` command ended


class Ending(NamedTuple):
    state: State
    reason: str
    exit_code: int


def left_by(source: str) -> Ending:
    """`source` is that of a `quit` command."""
    if source in signal.Signals.__members__:
        return Ending("interrupted", f"received {source}", 128 + signal.Signals[source])
    reason = "quit_after_minutes ran out" if source == "quit_after_minutes" else f"quit by {source}"
    return Ending("interrupted", reason, LEFT)
