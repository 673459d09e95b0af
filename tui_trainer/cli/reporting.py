"""The last words of a command that trains, and its exit code."""

from typing import TYPE_CHECKING

from tui_trainer.cli.output import complain, show
from tui_trainer.launch.resolve.request import Settled
from tui_trainer.launch.summary import settled_outcome, summary

if TYPE_CHECKING:  # `attach` starts sooner without it
    from tui_trainer.launch.launch import Launch


def report_settled(settled: Settled) -> int:
    words, code = settled_outcome(settled)
    (complain if code else show)(words)
    return code


def report_launch(launch: "Launch", *, cause_was_shown: bool) -> int:
    assert launch.ending is not None
    if launch.trace is not None and not cause_was_shown:
        complain(launch.trace)
    if launch.accepted:
        show(summary(launch.folder, launch.status()))
    if not cause_was_shown and (not launch.accepted or launch.ending.state == "failed"):
        complain(f"error: {launch.ending.reason}")
    return launch.ending.exit_code
