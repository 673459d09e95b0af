"""Reads weights from a run or a file without running its code, and holds them against a model."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tui_trainer.callbacks.arguments import some_of
from tui_trainer.engine.checkpoints.file import read_tensors
from tui_trainer.engine.checkpoints.snapshot import restored
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder, require_known_format

Weights = dict[str, Any]

_USUAL_KEYS = ("model", "state_dict", "model_state_dict")


def read_weights(path: Path, key: str | None = None) -> Weights:
    """`key` names a further model of one of our checkpoints, such as `ema`, or any other file's entry."""
    file = _file_of_run(RunFolder(path), key) if path.is_dir() else path
    content = _read(file)
    if not isinstance(content, Mapping):
        raise Refusal(f"{file} holds a {type(content).__name__}, not a state dict")
    is_ours = isinstance(content.get("format"), int) and "models" in content
    if is_ours:
        require_known_format(content["format"], file)
    if key is not None:
        entries = {"model": content["model"], **content["models"]} if is_ours else content
        choices = [name for name, entry in entries.items() if isinstance(entry, Mapping)]
        if key not in choices:
            raise Refusal(
                f"{file} has no weights under `{key}`. It has {some_of(choices) or 'one state dict'}"
            )
        content = entries[key]
    else:
        content = next(
            (content[name] for name in _USUAL_KEYS if isinstance(content.get(name), Mapping)), content
        )
    if not any(isinstance(value, Tensor) for value in content.values()):
        raise Refusal(
            f"{file} is no state dict. `key` can name one of its entries: {some_of(map(str, content))}"
        )
    weights: Weights = restored(dict(content))
    return weights


def _file_of_run(run: RunFolder, key: str | None) -> Path:
    """A finished run's final weights, or else its newest. Further models are in checkpoints alone."""
    if key is None and run.model.is_file():
        return run.model
    if not (steps := run.checkpoint_steps()):
        raise Refusal(f"{run.path} has neither a model.pt nor a checkpoint; name a run's folder or a file")
    return run.checkpoint(max(steps))


def _read(file: Path) -> Any:
    if not file.is_file():
        raise Refusal(f"there is no file or run {file}")
    if zipfile.is_zipfile(file):
        return read_tensors(file)
    try:
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        return torch.load(file, map_location="cpu", weights_only=True)  # torch's format before zip files
    except (
        OSError,
        RuntimeError,
        LookupError,
        EOFError,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ):
        raise Refusal(f"{file} is damaged, or is no file of weights that can be loaded safely") from None


@dataclass
class Fit:
    """How weights fit a model, by the model's keys."""

    loadable: Weights
    mismatched: list[str]
    missing: list[str]
    unknown: list[str]

    @classmethod
    def of(cls, weights: Weights, model: nn.Module) -> "Fit":
        own = model.state_dict(keep_vars=True)
        fit = cls({}, [], [], [])
        for saved_name, value in weights.items():
            name = saved_name if saved_name in own else _unwrapped(str(saved_name))
            if name not in own:
                fit.unknown.append(str(saved_name))
            elif (shapes := _unequal_shapes(value, own[name])) is not None:
                fit.mismatched.append(f"{name} ({shapes})")
                del own[name]
            else:
                fit.loadable[name] = value
        loaded = {id(own[name]) for name in fit.loadable if isinstance(own[name], Tensor)}
        # A file may hold tied weights under one of their names only.
        fit.missing = [name for name in own if name not in fit.loadable and id(own[name]) not in loaded]
        return fit

    def flaws(self, *, whole: bool = False) -> list[str]:
        """Long lists are cut short, unless `whole`."""
        listed = ", ".join if whole else some_of
        kinds = {"mismatched": self.mismatched, "missing": self.missing, "unknown": self.unknown}
        return [f"{len(names)} {kind}: {listed(names)}" for kind, names in kinds.items() if names]

    def load_into(self, model: nn.Module) -> None:
        model.load_state_dict(self.loadable, strict=False)


def _unwrapped(name: str) -> str:
    """Without the prefixes that DDP and torch.compile add."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _unequal_shapes(saved: Any, own: Any) -> str | None:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return None
    shape = list(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
    return None if shape == list(own.shape) else f"{shape} in the file, {list(own.shape)} in the model"
