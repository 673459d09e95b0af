"""Finds the weights that a run, a checkpoint or another file stands for. Nothing in a file is executed."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tui_trainer.config import Config, load_config, load_config_text
from tui_trainer.engine.checkpoints.file import Checkpoint, as_checkpoint, read_checkpoint, read_tensors
from tui_trainer.engine.checkpoints.snapshot import whole
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import read_status

_OF_A_RUN = ("final", "best", "last")
_USUAL_ENTRIES = ("model", "state_dict", "model_state_dict")
_ENTRIES_SHOWN = 8
_UNREADABLE = (OSError, RuntimeError, LookupError, EOFError, pickle.UnpicklingError)


@dataclass(frozen=True)
class Weights:
    state: dict[str, Any]
    file: Path
    folder: RunFolder | None = None  # None outside a run
    kind: str = ""
    saved: Checkpoint | None = None  # None for bare weights

    def checkpoint(self) -> Checkpoint:
        """The one that they belong to, with them as its `model`."""
        if self.folder is not None:
            self.folder.own_config()  # refuses a watched script's
        if self.saved is None:
            raise Refusal(f"{self.file} holds bare weights, without a job; name a run or a checkpoint")
        return self.saved | {"model": self.state}

    def config(self) -> Config:
        """Of their job. A run's own knows where the files are now."""
        if self.folder is not None:
            return load_config([self.folder.own_config()])
        return load_config_text(self.checkpoint()["config"], self.file)

    @property
    def source_copies(self) -> Path | None:
        return None if self.folder is None else self.folder.source

    def __str__(self) -> str:
        step = "" if self.saved is None else f"of step {self.saved['step']}"
        return " ".join(filter(None, ["the", self.kind, "weights", step]))


def find_weights(source: Path, which: str | None = None, *, bare: bool = False) -> Weights:
    """`which` is final, best, last, a step, averaged, a further model's name, or a foreign file's entry.

    `bare` spares the reading of a checkpoint where `model.pt` is enough.
    """
    source = source.expanduser().absolute()
    picks_checkpoint = which is not None and (which in _OF_A_RUN or which.isdecimal())
    point, name = (which, None) if picks_checkpoint else (None, which)
    if not source.is_file():
        found = _of_run(RunFolder.existing(source), point, bare and not name)
    elif source.name == "model.pt" and (folder := RunFolder(source.parent)).holds_run():
        found = _of_run(folder, point or "final", bare and not name)
    elif not _is_checkpoint(content := _read(source)):
        return Weights(_entry(content, source, which), source)
    elif picks_checkpoint:
        raise Refusal(f"`{which}` picks one of a run's checkpoints, and {source.name} is one already")
    else:
        saved = as_checkpoint(content, source)
        found = Weights(whole(saved["model"]), source, RunFolder.around(source), saved=saved)
    return found if name is None else _further_model(found, name)


def _of_run(folder: RunFolder, which: str | None, bare: bool) -> Weights:
    identity, status = folder.single().read_identity(), read_status(folder)
    if identity.watched:
        return _of_script(folder, which)
    which = which or ("final" if status.state == "finished" else "last")
    steps = folder.checkpoint_steps()
    if which == "final" and status.state != "finished":
        choices = "`last` or `best`" if folder.best.exists() else "`last`"
        raise Refusal(f"{folder} is {status.state} and has no final weights yet; take {choices}")
    if which == "final" and (bare or not steps):
        return Weights(read_tensors(folder.model), folder.model, folder, which)
    if not steps:
        raise Refusal(f"{folder} has no checkpoint")
    if which == "best" and not folder.best.exists():
        raise Refusal(f"{folder} has no best checkpoint yet; take `last`")
    if which.isdecimal() and int(which) not in steps:
        raise Refusal(f"step {which} has no checkpoint; these steps do: {', '.join(map(str, steps))}")

    settings = identity.config | status.settings
    rule = settings.get("final_weights")
    ends_with_best = rule == "best" or (rule == "auto" and settings.get("stop.patience"))
    is_best = which == "best" or (which == "final" and ends_with_best and folder.best.exists())
    file = folder.best if is_best else folder.checkpoint(int(which) if which.isdecimal() else steps[-1])
    saved = read_checkpoint(file)
    # A callback may have changed the final weights after the last save.
    state = read_tensors(folder.model) if which == "final" else whole(saved["model"])
    return Weights(state, file, folder, "" if which.isdecimal() else which, saved)


def _of_script(folder: RunFolder, which: str | None) -> Weights:
    steps = folder.checkpoint_steps()
    if not steps:
        raise Refusal(f"{folder} is a watched script, and has no checkpoint of a plain loop")
    if which not in (None, "last", *map(str, steps)):
        raise Refusal(f"a watched script's weights are `last` or one of {', '.join(map(str, steps))}")
    file = folder.checkpoint(int(which) if which and which.isdecimal() else steps[-1])
    saved = read_tensors(file)
    return Weights(saved["model"], file, folder, saved=saved)


def _further_model(found: Weights, which: str) -> Weights:
    models = found.checkpoint().get("models", {})
    name = next(iter(models)) if which == "averaged" and which not in models and len(models) == 1 else which
    if name in models:
        return replace(found, state=models[name], kind=name)
    if which != "averaged":
        choices = ", ".join([*_OF_A_RUN, "a step", "averaged", *models])
        raise Refusal(f"the weights must be one of {choices}; not {which}")
    if models:
        raise Refusal(f"there are several averaged models; name one of {', '.join(models)}")
    raise Refusal("this run keeps no averaged weights; they come from a callback such as EMA")


def _read(file: Path) -> Any:
    if zipfile.is_zipfile(file):
        return read_tensors(file)
    try:
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        return torch.load(file, map_location="cpu", weights_only=True)  # torch's format before zip files
    except PermissionError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None
    except (*_UNREADABLE, safetensors.SafetensorError):
        raise Refusal(f"{file} is damaged or not a checkpoint: it cannot be loaded safely") from None


def _is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), int) and "models" in content


def _entry(content: Any, file: Path, name: str | None) -> dict[str, Any]:
    """The state dict in a file that another program wrote."""
    if not isinstance(content, Mapping):
        raise Refusal(f"{file} holds a {type(content).__name__}, not a state dict")
    entries = {str(key): entry for key, entry in content.items() if isinstance(entry, Mapping)}
    choices = ", ".join(list(entries)[:_ENTRIES_SHOWN])
    if name is not None and name not in entries:
        raise Refusal(f"{file} has no weights under `{name}`. It has {choices or 'one state dict'}")
    state = next((entries[key] for key in (name, *_USUAL_ENTRIES) if key in entries), content)
    if not any(isinstance(value, torch.Tensor) for value in state.values()):
        advice = f". `weights` can name one of its entries: {choices}" if choices else ""
        raise Refusal(f"{file} is no state dict{advice}")
    return dict(state)
