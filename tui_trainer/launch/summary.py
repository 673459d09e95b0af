"""What is printed when a launch is over, or when there is nothing to train."""

from collections.abc import Iterator

from tui_trainer.errors import LiveElsewhere
from tui_trainer.launch.advice import advice
from tui_trainer.launch.resolve.request import Settled
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import DIVERGED
from tui_trainer.run.status import Status


def summary(folder: RunFolder, status: Status, *, in_python: bool = False) -> str:
    place = f"step {status.step}" + (f" of {status.member}" if status.member else "")
    lines = [f"{folder}: {status.state} at {place}" + (f": {status.reason}" if status.reason else "")]
    figures = (
        _group_figures(folder, status, status.members.kind) if status.members else _figures(folder, status)
    )
    lines += [f"  {line}" for line in figures]
    return "\n".join([*lines, *advice(folder, status, in_python)])


def _figures(folder: RunFolder, status: Status) -> Iterator[str]:
    if status.best is not None:
        yield f"best     {status.best.name} {text.number(status.best.value)} at step {status.best.step}"
    if tested := {name: value for name, value in status.metrics.items() if name.startswith("test/")}:
        yield f"test     {text.figures(tested)}"
    if status.skipped_steps:
        yield f"skipped  {text.plural(status.skipped_steps, 'step')}"
    if status.state == "finished":
        yield f"weights  {folder}/model.pt"


def _group_figures(folder: RunFolder, status: Status, kind: str) -> Iterator[str]:
    names = [name.removeprefix("mean/") for name in status.metrics if name.startswith("mean/")]
    if status.state == "finished" and names:
        for name in names:
            mean, std = status.metrics[f"mean/{name}"], status.metrics.get(f"std/{name}")
            spread = "" if std is None else f" +/- {text.number(std)}"
            yield f"{name:<{max(map(len, names))}}  {text.number(mean)}{spread}"
        if "report" in status.alerts:
            yield status.alerts["report"]
        yield f"each {kind}'s scores are in {folder}/{folder.table(kind).name}"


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
