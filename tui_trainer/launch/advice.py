"""What the user can do next with a run."""

import contextlib
import shlex
from collections.abc import Iterator

from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.status import Status


def failed_untrained(folder: RunFolder, status: Status) -> bool:
    """Whether it failed before its first step, so that there is nothing to continue or to lose."""
    saved = (step for run in (folder, *folder.members()) for step in run.checkpoint_steps())
    return status.state == "failed" and status.step == 0 and not any(saved)


def resume_command(folder: RunFolder, *overrides: str, in_python: bool = False) -> str:
    with contextlib.suppress(Refusal):
        in_python |= not folder.read_identity().fingerprint  # no command can build its live objects
    if in_python:
        return f"fit(config, {''.join(f'{word!r}, ' for word in overrides)}resume={str(folder)!r})"
    return shlex.join(["tui-trainer", "--resume", str(folder), *overrides])


def advice(folder: RunFolder, status: Status, in_python: bool) -> Iterator[str]:
    if status.live:
        yield f"Watch it with: tui-trainer attach {shlex.quote(str(folder))}"
    elif failed_untrained(folder, status):
        yield "Nothing has been trained yet: mend the cause, and start it again."
    elif status.state == "diverged" and status.skipped_steps >= status.step:
        yield "All steps were skipped, so going back cannot help: mend the cause, and start a new run."
    elif status.state == "diverged":
        command = resume_command(folder, f"nan.rollbacks={status.rollbacks + 3}", in_python=in_python)
        yield f"Go back to its last healthy checkpoint with: {command}"
    elif status.state != "finished" or status.ended_by == "stop":
        if status.state == "failed":
            yield "Mend the cause first. If that takes a setting, add it below as an override, KEY=VALUE."
        yield f"Continue with: {resume_command(folder, in_python=in_python)}"
