"""Gives values to a model that was built on the meta device, one layer at a time."""

import math
from collections.abc import Callable, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tui_trainer.engine.compute.shards import is_sharded, own_part
from tui_trainer.errors import Refusal
from tui_trainer.nested import tables_of, versions

_OWN_METHODS = ("reset_parameters", "_reset_parameters")


def is_on_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))


def materialise(
    model: nn.Module, reseed: Callable[..., None], done: Callable[[nn.Module], None] = lambda _: None
) -> None:
    """On the host, inner layers first. `done` gets each layer once it has its values, and may shard it.

    A layer is initialised by its `reset_parameters`, and then by the model's `_init_weights(layer)`, as
    Hugging Face has it. Each has a seed of its own, so the values do not depend on device or sharding.
    """
    made: WeakValueDictionary[Tensor, Tensor] = WeakValueDictionary()  # for tied ones; sharding frees them
    has_meta = {layer: is_on_meta(layer) for layer in model.modules()}

    def visit(name: str, layer: nn.Module, initialise: Any) -> None:
        initialise = getattr(layer, "_init_weights", initialise)
        for key, child in layer.named_children():
            if child in has_meta:  # a layer may stand in two places
                visit(f"{name}.{key}".lstrip("."), child, initialise)
        if has_meta.pop(layer):
            is_unmarked = _allocate(layer, made)
            reseed("build", "model", name)
            _initialise(name or "the model", layer, initialise, needs_values=is_unmarked)
        done(layer)

    visit("", model, None)
    made.clear()  # torch cannot swap a tensor that has a weak reference
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if own_part(tensor).isnan().any():
            raise Refusal(
                f"{name} was built on the meta device, and nothing gave it values; "
                "set it in a method `reset_parameters` of its layer"
            )


def _allocate(layer: nn.Module, made: MutableMapping[Tensor, Tensor]) -> bool:
    """Its own tensors, as NaN where their type has that. Returns whether one has not."""
    is_unmarked = False
    for table in tables_of(layer):
        for key, meta in list(table.items()):
            if meta is not None and meta.is_meta:
                if (real := made.get(meta)) is None:
                    real = torch.full_like(meta, math.nan if meta.is_floating_point() else 0, device="cpu")
                    if isinstance(meta, nn.Parameter):
                        real = nn.Parameter(real, meta.requires_grad)
                    made[meta] = real
                    is_unmarked |= not meta.is_floating_point()
                setattr(layer, key, real)
    return is_unmarked


@torch.no_grad()
def _initialise(name: str, layer: nn.Module, by_model: Any, *, needs_values: bool) -> None:
    own = next((getattr(layer, method) for method in _OWN_METHODS if hasattr(type(layer), method)), None)
    if needs_values and own is None and by_model is None:
        raise Refusal(f"{name} was built on the meta device, and has no `reset_parameters` to give it values")
    shards = list(filter(is_sharded, layer.parameters()))
    before = versions(shards)
    if own is not None:
        own()
    if by_model is not None:
        by_model(layer)
    if versions(shards) != before:
        raise Refusal(
            f"initialising {name} changes layers inside it that are sharded by then; "
            "with a model on the meta device, let each sharded layer set its own parameters"
        )
