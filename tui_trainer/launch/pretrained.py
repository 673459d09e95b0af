"""An earlier run's model, as a part of a config."""

import zipfile
from pathlib import Path
from typing import Any

from torch import nn

from tui_trainer.callbacks.weights import Fit, read_weights
from tui_trainer.config import Config, load_config, load_config_text
from tui_trainer.engine.checkpoints.file import read_tensors
from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.run.folder import RunFolder


def pretrained(path: str | Path, model: nn.Module | None = None, key: str | None = None) -> nn.Module:
    """`model` with the weights in `path`. Without one, it is built from the config of the run there."""
    path = Path(path)
    try:
        weights = read_weights(path, key)
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None
    model = _built_as_in_its_run(path) if model is None else model
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, as in {{_target_: file.py:Net}}, not {model!r}")
    fit = Fit.of(weights, model)
    if fit.flaws():
        raise ValueError(f"{path} does not fit the model: {'; '.join(fit.flaws())}")
    fit.load_into(model)
    return model


def _built_as_in_its_run(path: Path) -> Any:
    config, sources = _config_of(path)
    builder = make_builder(config, sources)
    references = [str(value) for name, value in config.flat.items() if name.startswith("model.")]
    if any(reference.startswith("data.train") for reference in references):
        builder.provide("data.train", builder.build(config.settings.data.train, "data.train"))
    return builder.build(config.settings.model, "model")


def _config_of(path: Path) -> tuple[Config, Path | None]:
    """Also where the run keeps its copies of the user's files."""
    run = RunFolder(path.parent if path.name == "model.pt" else path)
    run = run if run.config.is_file() else RunFolder.around(path) or run
    if run.config.is_file():
        return load_config([run.config]), run.source
    if zipfile.is_zipfile(path) and isinstance(text := read_tensors(path).get("config"), str):
        return load_config_text(text, path), None
    raise ValueError(f"{path} holds bare weights, so `model` must say what they belong to")
