"""An earlier run's model, as a part of a config."""

from pathlib import Path
from typing import Any

from torch import nn

from tui_trainer.callbacks.starting_weights import WeightsMatch
from tui_trainer.config import Config
from tui_trainer.engine.checkpoints.snapshot import completed, restored
from tui_trainer.engine.checkpoints.weights import Weights, find_weights
from tui_trainer.engine.compute.meta import is_on_meta, materialise
from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.resolve.choosing import edited_sources


def pretrained(
    path: str | Path, model: nn.Module | None = None, weights: str | int | None = None
) -> nn.Module:
    """`model` with the weights in `path`. Without one, it is built from the config of the run there."""
    try:
        found = find_weights(Path(path), None if weights is None else str(weights), bare=True)
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None
    model = _built_as_in_its_run(found) if model is None else model
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, as in {{_target_: file.py:Net}}, not {model!r}")
    if is_on_meta(model):
        materialise(model, lambda *_: None)
    try:
        fit = WeightsMatch(completed(restored(found.state), model), model)
    except Refusal as refusal:
        raise ValueError(f"{path} does not fit the model: {refusal}") from None
    if fit.flaws():
        raise ValueError(f"{path} does not fit the model: {'; '.join(fit.flaws())}")
    model.load_state_dict(fit.loadable, strict=False)
    return model


def edits_since(weights: Weights, config: Config) -> str | None:
    """A warning, if the code that would be built is no longer the run's."""
    edited = [] if weights.folder is None else edited_sources(weights.folder.read_identity(), config)
    return f"{', '.join(edited)} changed since this run's last launch" if edited else None


def _built_as_in_its_run(weights: Weights) -> Any:
    if weights.folder is None and weights.saved is None:
        raise ValueError(f"{weights.file} holds bare weights, so `model` must say what they belong to")
    config = weights.config()
    builder = make_builder(config, weights.source_copies)
    references = [str(value) for name, value in config.flat.items() if name.startswith("model.")]
    if any(reference.startswith("data.train") for reference in references):
        builder.provide("data.train", builder.build(config.settings.data.train, "data.train"))
    return builder.build(config.settings.model, "model")
