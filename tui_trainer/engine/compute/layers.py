"""The layers of a model that a config picks by name and class."""

from fnmatch import fnmatchcase

from torch import nn

from tui_trainer.config import Config
from tui_trainer.config.sections import Layers
from tui_trainer.run import text


def chosen_layers(model: nn.Module, choice: Layers, config: Config, key: str) -> dict[str, nn.Module]:
    """Those that meet each criterion that is given, outer ones first. The model itself is never one."""
    layers = {name: layer for name, layer in model.named_modules() if name}
    chosen = {
        name: layer
        for name, layer in layers.items()
        if (not choice.match or any(fnmatchcase(name, pattern) for pattern in choice.match))
        and (not choice.types or any(kind.__name__ in choice.types for kind in type(layer).__mro__))
    }
    if not chosen:
        kinds = list(dict.fromkeys(type(layer).__name__ for layer in layers.values()))
        raise config.error(
            key, f"matches no layer of the model, which has {text.some_of(kinds, 8) or 'none'}"
        )
    return chosen
