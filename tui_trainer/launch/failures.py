"""What to tell the user about an exception that ended a run."""

import re
import traceback
from dataclasses import dataclass
from pathlib import Path

import tui_trainer
from tui_trainer.errors import Refusal, is_out_of_memory
from tui_trainer.run.outcome import Ending, failed

_PACKAGE = Path(tui_trainer.__file__).parent
# These refuse unfit settings and data with a ValueError, as the parts that users write do.
_PARTS = tuple(str(_PACKAGE / name) for name in ("builtin", "callbacks", "losses.py"))
_OF_TRANSPORT = re.compile(
    r"gloo.transport|caused pair closure|NCCL communicator was aborted|ncclRemoteError"
)
_OF_TORCH = ("DistNetworkError", "DistStoreError")


class RankGone(Exception):
    """This rank stopped waiting for the others, since one of them has failed."""


@dataclass(frozen=True)
class Failure:
    ending: Ending
    trace: str | None = None  # where it would help the user
    error: BaseException | None = None  # if it was raised in this process
    is_secondary: bool = False  # a collective broke, so the cause lies with another rank
    is_logged: bool = False  # in the member of a group that it befell

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        of_transport = isinstance(error, RuntimeError) and _OF_TRANSPORT.search(str(error))
        is_secondary = isinstance(error, RankGone) or type(error).__name__ in _OF_TORCH or bool(of_transport)
        return cls(*explain(error), error, is_secondary)


def explain(error: BaseException) -> tuple[Ending, str | None]:
    """The ending, and the traceback if one would help."""
    report = traceback.TracebackException.from_exception(error)
    is_ours = isinstance(error, ValueError) and report.stack[-1].filename.startswith(_PARTS)
    if isinstance(error, Refusal) or is_ours:
        return failed(str(error), getattr(error, "exit_code", Refusal.exit_code)), None
    theirs = [frame for frame in report.stack if not frame.filename.startswith((f"{_PACKAGE}/", "<frozen"))]
    if theirs and theirs[-1] is report.stack[-1]:  # otherwise the fault may be ours, and all frames matter
        report.stack[:] = theirs
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    message = lines[-1 if "Original Traceback" in str(error) else 0]  # a loader worker's ends with the cause
    reason = f"{type(error).__name__}: {message}" if message else type(error).__name__
    if is_out_of_memory(error):
        reason = ": ".join([f"out of memory ({reason})", *getattr(error, "__notes__", ())])
    if "more than 1 value per channel" in message:  # BatchNorm's words for a batch of one sample
        reason += "; if that was an epoch's short last batch, data.drop_last=true leaves it out"
        reason += " (a DataLoader has a drop_last of its own)"
    return failed(reason), "".join(report.format()).rstrip()
