"""The file that holds a bad batch, with what it takes to run that batch again."""

import itertools
from pathlib import Path
from typing import Any

import torch

from tui_trainer.engine.checkpoints.file import read_tensors, write_tensors
from tui_trainer.engine.checkpoints.snapshot import device_paths, restored, snapshot
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.task import Task
from tui_trainer.errors import Refusal
from tui_trainer.nested import map_tensors
from tui_trainer.run.folder import FORMAT, require_known_format

SavedBatch = dict[str, Any]

_POSITION = ("step", "epoch", "epoch_batches")


def pack(batch: Any) -> SavedBatch:
    """A safe file holds no classes, so of a batch that has some it gets the tensors alone, or nothing."""
    if _is_plain(batch):
        return {"batch": snapshot(batch)}
    tensors = _tensors(batch)
    return {"tensors": snapshot(tensors)} if tensors and all(map(torch.is_tensor, tensors)) else {}


def save(saved: SavedBatch, task: Task, progress: Progress, *, keep: int, with_weights: bool) -> str | None:
    """For the step under way. Returns the file's path within the run folder, if it was written."""
    if not keep or not saved.keys() & {"batch", "tensors"}:
        return None
    path = task.env.folder.path / "nan" / f"batch-{progress.current_step:08d}.pt"
    position = {name: getattr(progress, name) for name in _POSITION}
    saved = {"format": FORMAT, "step": progress.current_step, "position": position, **saved}
    try:
        if with_weights:
            live = {name: part.state_dict() for name, part in task.stateful().items()}
            state = snapshot(live)
            saved |= {"model": state.pop("model"), "state": state}
            saved["on_device"] = {name: device_paths(one) for name, one in live.items()}
        path.parent.mkdir(exist_ok=True)
        write_tensors(path, saved, durable=False)
        others = [old for old in path.parent.glob("batch-*.pt") if old != path]
        others.sort(key=lambda old: (old.stat().st_mtime_ns, old.name), reverse=True)  # steps can go back
        for old in others[keep - 1 :]:
            old.unlink()
    except (OSError, RuntimeError, Refusal):
        return None
    return str(path.relative_to(task.env.folder.path))


def read(path: Path) -> SavedBatch:
    """Runs no code from the file. Raises `Refusal`."""
    saved = read_tensors(path)
    if not isinstance(saved, dict) or not saved.keys() >= {"format", "position", "index", "samples"}:
        raise Refusal(f"{path} is not a saved batch; a run keeps those in its nan folder")
    require_known_format(saved["format"], path)
    return saved


def unpack(saved: SavedBatch, feed: Feed) -> Any:
    """The batch. `feed` gives the form of one that was saved as its tensors alone."""
    if "batch" in saved:
        return restored(saved["batch"])
    template = feed.first_batch()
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
