"""Which layers are in eval mode, and which parameters are frozen."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tui_trainer.engine.compute.buffers import keeping_buffers
from tui_trainer.errors import Refusal


def modes_of(module: nn.Module) -> list[tuple[nn.Module, bool]]:
    return [(layer, layer.training) for layer in module.modules()]


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """By `train`, in which some layers do more than set the flag. It reaches children, so they come later."""
    for layer, training in modes:
        if layer.training != training:
            layer.train(training)
            layer.training = training


def start_training(model: nn.Module) -> list[str]:
    """`model.train()`, but for the parts that the user put in eval mode. Returns their names.

    A pretrained model arrives in eval mode as a whole, which is no choice of the user's. So a part stays
    only if its parent is training, and it is wholly frozen or a layer with running statistics.
    """
    kept: list[str] = []
    for name, part in model.named_modules():
        parent = model.get_submodule(name.rpartition(".")[0])
        is_frozen = not any(parameter.requires_grad for parameter in part.parameters())
        is_chosen = not part.training and (part is model or parent.training)
        if is_chosen and (is_frozen or hasattr(part, "running_mean")):
            kept.append(name)
    modes = [mode for name in kept for mode in modes_of(model.get_submodule(name))]
    model.train()
    set_modes(modes)
    return kept


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Afterwards each layer has the mode and the buffers that it had."""
    modes = modes_of(module)
    module.eval()
    try:
        with torch.no_grad(), keeping_buffers(module):
            yield
    except RuntimeError as error:
        if not re.search("does(n't| not) require grad", str(error)):
            raise
        raise Refusal(
            "evaluation runs without gradients, and your code asked for one. "
            "Put `with torch.enable_grad():` around the forward pass that needs them"
        ) from error
    finally:
        set_modes(modes)


class Modes:
    """What has been frozen, released or switched since the launch's setup. No `state_dict` holds that."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters, self._layers = dict(module.named_parameters()), dict(module.named_modules())
        self._at_setup = self._flags()

    def _flags(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {name: parameter.requires_grad for name, parameter in self._parameters.items()},
            "training": {name: layer.training for name, layer in self._layers.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        """The changes alone, so that a resume follows a user who has edited what the model starts with."""
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self._at_setup[kind][name]}
            for kind, flags in self._flags().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        wanted = {kind: flags | state.get(kind, {}) for kind, flags in self._at_setup.items()}
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(wanted["requires_grad"][name])
        set_modes([(layer, wanted["training"][name]) for name, layer in self._layers.items()])
