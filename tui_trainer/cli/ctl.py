"""`ctl`: one command to a live run."""

import time
from collections.abc import Sequence
from pathlib import Path

from tui_trainer.cli.output import complain, show
from tui_trainer.errors import Refusal
from tui_trainer.run import stacks, text
from tui_trainer.run.commands import Command, parse_command
from tui_trainer.run.events import Answered, Profiled
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import read_events
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.read.reader import FolderLink, read_status, read_statuses
from tui_trainer.run.vitals import Vitals

_ROUND_SECONDS = 0.01
_QUIET_SECONDS = 20.0
_STALLED_SECONDS = 3.0
_JOURNAL_SECONDS = 5.0  # a flood of commands may push an answer out of the status before we look


def ctl_command(run: Path, words: Sequence[str]) -> int:
    if words and words[0] == "stack":
        if words[1:]:
            raise Refusal("stack takes no argument")
        return _show_stacks(RunFolder.existing(run))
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
    if answer is not None and command.action == "profile":
        _show_profile(link.folder, command)
    if answer is None:
        status = link.status()
        is_on = status.live and status.launch == launch
        is_stuck = is_on and status.stalled and command.action == "quit"
        turn = "it will save and quit if it gets going again" if is_stuck else "it waits its turn"
        outcome = "it was not carried out" if was_waiting else turn if is_on else "it was not answered"
        complain(f"error: {link.folder} is now {status.shown_state}, and {outcome}")
        if status.stalled:
            complain("\n".join(stacks.report(status.stacks)))
        if is_stuck:
            complain(
                "To end it now, and lose the steps since its newest checkpoint, "
                f"run this on {status.host}: kill -9 {status.pid}"
            )
    elif answer.ok:
        show(answer.text)
    else:
        complain(f"error: {answer.text}")
    return 0 if answer is not None and answer.ok else FAILED


def _wait(link: FolderLink, launch: str, command: Command) -> Answered | None:
    """After `stop` and `quit` it also waits for the launch to end, so that a script can go on at once."""
    began = looked = time.monotonic()
    next_word = _QUIET_SECONDS
    while True:
        status = link.status()
        is_over, answers = not status.live or status.launch != launch, status.answers
        if is_over or time.monotonic() - looked > _JOURNAL_SECONDS:
            looked, answers = time.monotonic(), [*answers, *read_events(link.folder.journal, Answered)]
        answer = next((answer for answer in answers if answer.id == command.id), None)
        if is_over or (answer is not None and not (answer.ok and command.action in ("stop", "quit"))):
            return answer
        waited = time.monotonic() - began
        if status.stalled and not status.of_sweep and waited > _STALLED_SECONDS:
            return answer
        if waited >= next_word:
            next_word *= 3
            doing = f" ({status.activity})" if status.activity else ""
            complain(
                f"still waiting after {text.duration(waited)}: the run is {status.shown_state}{doing}"
                + ("" if status.watched else f". See where with: tui-trainer ctl {link.folder} stack")
            )
        time.sleep(_ROUND_SECONDS)


def _show_profile(folder: RunFolder, command: Command) -> None:
    """That of a cross-validation is in its fold's journal."""
    for run in (folder, *reversed(folder.members())):
        for profile in read_events(run.journal, Profiled):
            if profile.id == command.id:
                show(text.profile_table(profile))
                return


def _show_stacks(folder: RunFolder) -> int:
    """The watchdogs answer this, since the run itself may be stuck."""
    status = read_status(folder)
    if status.watched or not status.live:
        why = "is a watched script, which has no watchdog" if status.live else f"is {status.state}"
        complain("\n".join([f"error: {folder} {why}", *stacks.report(status.stacks)]))
        return FAILED
    runs = {folder: status}
    if status.of_sweep:
        trials = folder.members()
        runs = {trial: its for trial, its in zip(trials, read_statuses(trials), strict=True) if its.live}
    has_answered = False
    for run, its in runs.items():
        try:
            places = [stack for answer in Vitals.of(run, its).ask() for stack in answer.stacks]
        except OSError as error:
            complain(f"error: cannot ask {run}, as we cannot write to it: {error.strerror}")
            return FAILED
        has_answered |= any(stack.frames for stack in places)
        show("\n".join([f"{run} is {its.shown_state} at step {its.step}", *stacks.report(places)]))
    if not has_answered:
        complain(f"error: no process of {folder} has answered")
    return 0 if has_answered else FAILED
