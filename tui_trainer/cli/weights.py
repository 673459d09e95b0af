"""Which weights `eval` and `export` mean. Importing this loads torch."""

from dataclasses import dataclass
from pathlib import Path

from tui_trainer.engine.checkpoints.file import Checkpoint, read_checkpoint, read_tensors
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.watch import read_status

_OF_A_RUN = ("final", "best", "last")


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint  # its `model` holds the chosen weights
    file: Path
    folder: RunFolder | None  # None for a checkpoint that was copied out of its run
    kind: str

    def __str__(self) -> str:
        return " ".join(filter(None, ["the", self.kind, f"weights of step {self.checkpoint['step']}"]))


def find_weights(source: Path, which: str | None) -> Weights:
    """`source` is a run or a checkpoint. `which` is final, best, last, a step, averaged or a model's name."""
    source = source.expanduser().absolute()
    picks_checkpoint = which is not None and (which in _OF_A_RUN or which.isdecimal())
    if source.name == "model.pt" and RunFolder(source.parent).holds_run():
        found = _of_run(RunFolder(source.parent), which if picks_checkpoint else "final")
    elif not source.is_file():
        found = _of_run(RunFolder.existing(source), which if picks_checkpoint else None)
    elif picks_checkpoint:
        raise Refusal(f"--weights {which} picks one of a run's checkpoints, and {source.name} is one already")
    else:
        found = Weights(read_checkpoint(source), source, RunFolder.around(source), "")
    return found if which is None or picks_checkpoint else _further_model(found, which)


def _of_run(folder: RunFolder, which: str | None) -> Weights:
    identity, status = folder.single().read_identity(), read_status(folder)
    which = which or ("final" if status.state == "finished" else "last")
    if not (steps := folder.checkpoint_steps()):
        raise Refusal(f"{folder} has no checkpoint")
    if which == "final" and status.state != "finished":
        raise Refusal(f"{folder} is {status.state} and has no final weights yet; try --weights last or best")
    if which == "best" and not folder.best.exists():
        raise Refusal(f"{folder} has no best checkpoint yet; try --weights last")
    if which.isdecimal() and int(which) not in steps:
        raise Refusal(f"step {which} has no checkpoint; these steps do: {', '.join(map(str, steps))}")

    settings = identity.config | status.settings
    rule = settings.get("final_weights")
    ends_with_best = rule == "best" or (rule == "auto" and settings.get("stop.patience"))
    is_best = which == "best" or (which == "final" and ends_with_best and folder.best.exists())
    file = folder.best if is_best else folder.checkpoint(int(which) if which.isdecimal() else steps[-1])
    checkpoint = read_checkpoint(file)
    if which == "final":  # a callback may have changed them after the last save
        checkpoint["model"] = read_tensors(folder.model)
    return Weights(checkpoint, file, folder, "" if which.isdecimal() else which)


def _further_model(found: Weights, which: str) -> Weights:
    models = found.checkpoint.get("models", {})
    name = next(iter(models)) if which == "averaged" and which not in models and len(models) == 1 else which
    if name in models:
        return Weights(found.checkpoint | {"model": models[name]}, found.file, found.folder, name)
    if which != "averaged":
        choices = ", ".join([*_OF_A_RUN, "a step", "averaged", *models])
        raise Refusal(f"--weights must be one of {choices}; not {which}")
    if models:
        raise Refusal(f"there are several averaged models; give --weights one of {', '.join(models)}")
    raise Refusal("this run keeps no averaged weights; they come from a callback such as EMA")
