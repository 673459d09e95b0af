"""How a launch ended: in a sentence for people, and as a cause and an exit code for programs."""

import signal
from typing import NamedTuple

from tui_trainer.run.events import EndedBy, State

FAILED, DIVERGED, LEFT = 1, 3, 75
THE_REPLAY = "the replay"  # as the source of a command


class Ending(NamedTuple):
    state: State
    reason: str
    exit_code: int
    ended_by: EndedBy


def finished(ended_by: EndedBy, reason: str) -> Ending:
    return Ending("finished", reason, 0, ended_by)


def diverged(reason: str) -> Ending:
    return Ending("diverged", reason, DIVERGED, "divergence")


def failed(reason: str, exit_code: int = FAILED) -> Ending:
    return Ending("failed", reason, exit_code, "error")


def stalled(words: str) -> Ending:
    return Ending("interrupted", f"quit by stall.action, after {words}", LEFT, "stall")


def stopped_by(source: str) -> Ending:
    """`source` is that of a `stop` command."""
    return finished("stop", f"stopped by {source}")


def left_by(source: str) -> Ending:
    """`source` is that of a `quit` command."""
    if source in signal.Signals.__members__:
        return Ending("interrupted", f"received {source}", 128 + signal.Signals[source], "signal")
    if source == "quit_after_minutes":
        return Ending("interrupted", "quit_after_minutes ran out", LEFT, "quit_after_minutes")
    return Ending("interrupted", f"quit by {source}", LEFT, "replay" if source == THE_REPLAY else "quit")
