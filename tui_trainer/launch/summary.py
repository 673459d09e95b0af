"""What is printed when a launch is over, or when there is nothing to train."""

import shlex
from collections.abc import Iterator

from tui_trainer.errors import LiveElsewhere
from tui_trainer.launch.groups import fold_report
from tui_trainer.launch.resolve.request import Settled
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import DIVERGED, STOPPED_BY
from tui_trainer.run.status import Status


def summary(folder: RunFolder, status: Status) -> str:
    quoted = shlex.quote(str(folder))
    place = f"step {status.step}" + (f" of fold {status.fold}" if status.fold else "")
    lines = [f"{folder}: {status.state} at {place}" + (f": {status.reason}" if status.reason else "")]
    lines += [f"  {line}" for line in (_fold_figures if status.folds else _figures)(folder, status)]
    if status.live:
        lines.append(f"Watch it with: tui-trainer attach {quoted}")
    elif status.state == "diverged":
        lines.append(
            f"Go back to its last healthy checkpoint with: "
            f"tui-trainer --resume {quoted} nan.rollbacks={status.rollbacks + 3}"
        )
    elif status.state != "finished" or status.reason.startswith(STOPPED_BY):
        lines.append(f"Continue with: tui-trainer --resume {quoted}")
    return "\n".join(lines)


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


def settled_outcome(settled: Settled) -> tuple[str, int]:
    """What to say, and the exit code."""
    status = settled.status
    if status.live:
        return (
            f"This run is already training, on {status.host}.\n{summary(settled.folder, status)}",
            LiveElsewhere.exit_code,
        )
    notes = "".join(f"{words}\n" for _, words in settled.notes)
    words = f"{summary(settled.folder, status)}\n{notes}Nothing was trained now. --fresh starts a new run."
    return words, DIVERGED if status.state == "diverged" else 0
