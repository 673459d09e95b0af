"""What a pass or a hook can change in a model besides its weights: modes, freezing and buffers."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tui_trainer.errors import Refusal
from tui_trainer.nested import tables_of, versions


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
    backup, before = BufferBackup(module), {layer: _versions(layer) for layer in module.modules()}
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if not re.search("does(n't| not) require grad", str(error)):
            raise
        raise Refusal(
            "evaluation runs without gradients, and your code asked for one. "
            "Put `with torch.enable_grad():` around the forward pass that needs them"
        ) from error
    finally:
        backup.restore([layer for layer, then in before.items() if then and _versions(layer) != then])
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


class BufferBackup:
    """Undoes what a pass did to the buffers: one NaN batch would ruin BatchNorm's statistics for good.

    A layer whose buffers changed also gets its plain attributes back, such as the length of a cache.
    """

    def __init__(self, module: nn.Module) -> None:
        self._layers = [layer for layer in module.modules() if tables_of(layer)[1]]
        self._attributes = {layer: dict(vars(layer)) for layer in self._layers}
        self._list_buffers()

    def take(self) -> None:
        if not self._layers:
            return
        self._attributes = {layer: dict(vars(layer)) for layer in self._layers}
        if self._replaced():
            self._list_buffers()
        elif self._live:  # a loss's `weight` is a buffer even when it is None
            with torch.no_grad():
                for copies, live in self._by_type.values():
                    torch._foreach_copy_(copies, live)

    @torch.no_grad()
    def restore(self, changed: Collection[nn.Module] = ()) -> None:
        """`changed` are layers whose buffers are known to have changed in place."""
        for layer in self._attributes.keys() & {*changed, *self._replaced()}:
            vars(layer).update(self._attributes[layer])
        for _, table, name, buffer, _ in self._entries:
            table[name] = buffer
        for live, copy in zip(self._live, self._copies, strict=True):
            if live.shape != copy.shape or live.requires_grad:
                live.data = copy.clone()
            elif 0 not in live.stride() or not torch.equal(live, copy):  # an expanded constant is read-only
                live.data.copy_(copy)  # an earlier turn's graph may hold it, with these very values

    def is_finite(self) -> bool:
        return all(bool(copy.isfinite().all()) for copy in self._copies)

    def _replaced(self) -> list[nn.Module]:
        """The layers that have assigned a new tensor to a buffer, or resized one."""
        return [
            layer
            for layer, table, name, buffer, shape in self._entries
            if table.get(name) is not buffer or (shape is not None and table[name].shape != shape)
        ]

    def _list_buffers(self) -> None:
        self._entries: list[tuple[nn.Module, dict[str, Any], str, Any, torch.Size | None]] = [
            (layer, table, name, buffer, buffer.shape if _is_copied(buffer) else None)
            for layer in self._layers
            for table in tables_of(layer)[1:]
            for name, buffer in table.items()
        ]
        # The buffers themselves: an alias would miss `buffer.data = ...`.
        self._live: list[Tensor] = [buffer for *_, buffer, shape in self._entries if shape is not None]
        self._copies = [buffer.detach().clone() for buffer in self._live]
        # One kernel copies all of a type. A mixed list would take one for each buffer.
        self._by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for copy, buffer in zip(self._copies, self._live, strict=True):
            copies, live = self._by_type.setdefault(buffer.dtype, ([], []))
            copies.append(copy)
            live.append(buffer)


def _is_copied(buffer: Any) -> bool:
    return buffer is not None and buffer.layout is torch.strided and not is_lazy(buffer)


def _versions(layer: nn.Module) -> list[tuple[int, int]] | None:
    """None for a lazy layer, which is meant to change."""
    buffers = list(layer.buffers(recurse=False))
    return None if any(map(is_lazy, buffers)) else versions(buffers)
