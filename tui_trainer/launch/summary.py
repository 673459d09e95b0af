"""What is printed when a launch is over, or when there is nothing to train."""

import shlex

from tui_trainer.errors import LiveElsewhere
from tui_trainer.launch.request import Settled
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import DIVERGED, STOPPED_BY
from tui_trainer.run.status import Status


def summary(folder: RunFolder, status: Status) -> str:
    quoted = shlex.quote(str(folder))
    lines = [
        f"{folder}: {status.state} at step {status.step}" + (f": {status.reason}" if status.reason else "")
    ]
    if status.best is not None:
        lines.append(
            f"  best     {status.best.name} {text.number(status.best.value)} at step {status.best.step}"
        )
    if tested := {name: value for name, value in status.metrics.items() if name.startswith("test/")}:
        lines.append(f"  test     {text.figures(tested)}")
    if status.skipped_steps:
        lines.append(f"  skipped  {text.plural(status.skipped_steps, 'step')}")
    if status.state == "finished":
        lines.append(f"  weights  {folder}/model.pt")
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
