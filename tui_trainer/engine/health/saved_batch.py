"""The file that holds a bad batch, with what it takes to run that batch again."""

import itertools
from pathlib import Path
from typing import Any

import torch

from tui_trainer.engine.checkpoints import content
from tui_trainer.engine.checkpoints.file import read_tensors
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.engine.compute.nested import map_tensors
from tui_trainer.engine.data.sets import first_batch
from tui_trainer.engine.job import Job
from tui_trainer.errors import Refusal
from tui_trainer.run.events import FORMAT
from tui_trainer.run.files import replacing
from tui_trainer.run.folder import require_known_format

SavedBatch = dict[str, Any]

_WEIGHTS = ("model", "loss", "step")
_POSITION = ("step", "epoch", "epoch_batches")


def pack(batch: Any) -> SavedBatch:
    """A safe file holds no classes, so of a batch that has some it gets the tensors alone, or nothing."""
    if _is_plain(batch):
        return {"batch": snapshot(batch)}
    tensors = _tensors(batch)
    return {"tensors": snapshot(tensors)} if tensors and all(map(torch.is_tensor, tensors)) else {}


def save(job: Job, saved: SavedBatch, *, with_weights: bool) -> str | None:
    """For the step under way. Returns the file's path within the run folder, if it was written."""
    keep, step = job.settings.nan.keep_batches, job.progress.step + 1
    if not keep or not job.ranks.leads or not saved.keys() & {"batch", "tensors"}:
        return None
    path = job.folder.path / "nan" / f"batch-{step:08d}.pt"
    position = {name: getattr(job.progress, name) for name in _POSITION}
    saved = {"format": FORMAT, "step": step, "seed": job.seeder.seed, "position": position, **saved}
    try:
        if with_weights:
            state = snapshot(
                {name: part.state_dict() for name, part in job.stateful().items() if name in _WEIGHTS}
            )
            saved |= {"model": state.pop("model"), "state": state}
        path.parent.mkdir(exist_ok=True)
        with replacing(path, durable=False) as file:
            torch.save(saved, file)
        others = [old for old in path.parent.glob("batch-*.pt") if old != path]
        others.sort(key=lambda old: (old.stat().st_mtime_ns, old.name), reverse=True)  # steps can go back
        for old in others[keep - 1 :]:
            old.unlink()
    except (OSError, RuntimeError, Refusal):
        return None
    return str(path.relative_to(job.folder.path))


def read(path: Path) -> SavedBatch:
    """Runs no code from the file. Raises `Refusal`."""
    saved = read_tensors(path)
    if not isinstance(saved, dict) or not saved.keys() >= {"format", "position", "index", "samples"}:
        raise Refusal(f"{path} is not a saved batch; a run keeps those in its nan folder")
    require_known_format(saved["format"], path)
    return saved


def load_weights(job: Job, saved: SavedBatch) -> None:
    """Raises `Refusal` if some do not fit, and has then loaded the others."""
    content.load(job, saved, only=_WEIGHTS)


def unpack(job: Job, saved: SavedBatch) -> Any:
    """Returns the batch, and puts the job where the run stood when it met that batch."""
    job.seeder.seed = saved["seed"]
    vars(job.progress).update({name: saved["position"][name] for name in _POSITION})
    job.optimization.freeze_for(job.progress.epoch + 1)
    if "batch" in saved:
        return restored(saved["batch"])
    template = first_batch(job.data.train)
    if len(_tensors(template)) != len(saved["tensors"]):
        raise Refusal("the saved batch does not have the form of this config's batches")
    tensors = iter(saved["tensors"])
    return map_tensors(template, lambda _: next(tensors))


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, itertools.chain(value, value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    try:
        return torch.is_tensor(value) or type(restored(snapshot(value))) is type(value)
    except Refusal:
        return False


def _tensors(batch: Any) -> list[Any]:
    found: list[Any] = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found
