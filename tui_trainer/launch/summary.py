"""What is printed when a launch is over, or when there is nothing to train."""

import contextlib
import shlex
from collections.abc import Iterator

from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.groups import fold_report
from tui_trainer.launch.resolve.request import Settled
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import DIVERGED
from tui_trainer.run.status import Status


def summary(folder: RunFolder, status: Status, *, in_python: bool = False) -> str:
    place = f"step {status.step}" + (f" of fold {status.fold}" if status.fold else "")
    lines = [f"{folder}: {status.state} at {place}" + (f": {status.reason}" if status.reason else "")]
    lines += [f"  {line}" for line in (_fold_figures if status.folds else _figures)(folder, status)]
    return "\n".join([*lines, *_advice(folder, status, in_python)])


def failed_untrained(folder: RunFolder, status: Status) -> bool:
    """Whether it failed before its first step, so that there is nothing to continue or to lose."""
    saved = (step for run in (folder, *folder.folds()) for step in run.checkpoint_steps())
    return status.state == "failed" and status.step == 0 and not any(saved)


def resume_command(folder: RunFolder, *overrides: str, in_python: bool = False) -> str:
    with contextlib.suppress(Refusal):
        in_python |= not folder.read_identity().fingerprint  # no command can build its live objects
    if in_python:
        return f"fit(config, {''.join(f'{word!r}, ' for word in overrides)}resume={str(folder)!r})"
    return shlex.join(["tui-trainer", "--resume", str(folder), *overrides])


def _advice(folder: RunFolder, status: Status, in_python: bool) -> Iterator[str]:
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


def _figures(folder: RunFolder, status: Status) -> Iterator[str]:
    if status.best is not None:
        yield f"best     {status.best.name} {text.number(status.best.value)} at step {status.best.step}"
    if tested := {name: value for name, value in status.metrics.items() if name.startswith("test/")}:
        yield f"test     {text.figures(tested)}"
    if status.skipped_steps:
        yield f"skipped  {text.plural(status.skipped_steps, 'step')}"
    if status.state == "finished":
        yield f"weights  {folder}/model.pt"


def _fold_figures(folder: RunFolder, status: Status) -> Iterator[str]:
    if status.state == "finished" and (lines := fold_report.lines_of(status.metrics)):
        yield from lines
        yield f"each fold's scores are in {folder}/{folder.fold_table.name}"


def settled_outcome(settled: Settled, *, in_python: bool = False) -> tuple[str, int]:
    """What to say, and the exit code."""
    status = settled.status
    words = summary(settled.folder, status, in_python=in_python)
    if status.live:
        return f"This run is already training, on {status.host}.\n{words}", LiveElsewhere.exit_code
    notes = "\n".join(note for _, note in settled.notes)
    if in_python:
        notes = notes.replace("--fresh", "fresh=True").replace("--run-dir", "run_dir")
        notes = notes.replace("--resume", "resume")
    return f"{words}\n{notes}", DIVERGED if status.state == "diverged" else 0
