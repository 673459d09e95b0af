"""`ctl`: one command to a live run."""

import time
from collections.abc import Sequence
from pathlib import Path

from tui_trainer.cli.output import complain, show
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command, parse_command
from tui_trainer.run.events import Answered
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import read_events
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.read.reader import FolderLink

_ROUND_SECONDS = 0.01
_JOURNAL_SECONDS = 5.0  # a flood of commands may push an answer out of the status before we look


def ctl_command(run: Path, words: Sequence[str]) -> int:
    command = parse_command(words, "ctl")
    link = FolderLink(RunFolder.existing(run))
    try:
        launch = link.status().launch
        link.send(command)
    except Refusal as refusal:
        complain(f"error: {refusal}")
        return FAILED
    try:
        answer = _wait(link, launch, command)
    finally:
        was_waiting = link.withdraw(command)
    if answer is None:
        outcome = "it was not carried out" if was_waiting else "it was not answered"
        complain(f"error: {link.folder} is now {link.status().state}, and {outcome}")
    elif answer.ok:
        show(answer.text)
    else:
        complain(f"error: {answer.text}")
    return 0 if answer is not None and answer.ok else FAILED


def _wait(link: FolderLink, launch: str, command: Command) -> Answered | None:
    """After `stop` and `quit` it also waits for the launch to end, so that a script can go on at once."""
    looked = time.monotonic()
    while True:
        status = link.status()
        is_over, answers = not status.live or status.launch != launch, status.answers
        if is_over or time.monotonic() - looked > _JOURNAL_SECONDS:
            looked, answers = time.monotonic(), [*answers, *read_events(link.folder.journal, Answered)]
        answer = next((answer for answer in answers if answer.id == command.id), None)
        if is_over or (answer is not None and not (answer.ok and command.action in ("stop", "quit"))):
            return answer
        time.sleep(_ROUND_SECONDS)
