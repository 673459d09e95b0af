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
_UNSET = 0x55  # in each byte of an integer or a bool, which have no NaN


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
    wanting = {name for name, one in (*model.named_parameters(), *model.named_buffers()) if one.is_meta}

    def visit(name: str, layer: nn.Module, initialise: Any) -> None:
        initialise = getattr(layer, "_init_weights", initialise)
        for key, child in layer.named_children():
            if child in has_meta:  # a layer may stand in two places
                visit(f"{name}.{key}".lstrip("."), child, initialise)
        if has_meta.pop(layer):
            _allocate(layer, made)
            reseed("build", "model", name)
            _initialise(name or "the model", layer, initialise)
        done(layer)

    visit("", model, None)
    made.clear()  # torch cannot swap a tensor that has a weak reference
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in wanting and _is_unset(own_part(tensor)):
            raise Refusal(
                f"{name} was built on the meta device, and nothing gave it values; "
                "set it in a method `reset_parameters` of its layer"
            )


def _allocate(layer: nn.Module, made: MutableMapping[Tensor, Tensor]) -> None:
    """Its own tensors."""
    for table in tables_of(layer):
        for key, meta in list(table.items()):
            if meta is not None and meta.is_meta:
                if (real := made.get(meta)) is None:
                    real = _unset_like(meta)
                    if isinstance(meta, nn.Parameter):
                        real = nn.Parameter(real, meta.requires_grad)
                    made[meta] = real
                setattr(layer, key, real)


def _unset_like(meta: Tensor) -> Tensor:
    if meta.is_floating_point() or meta.is_complex():
        return torch.full_like(meta, math.nan, device="cpu")
    raw = torch.full((meta.nbytes,), _UNSET, dtype=torch.uint8, device="cpu")
    return raw.view(meta.dtype).view(meta.shape)


def _is_unset(tensor: Tensor) -> bool:
    """A byte of that value may be meant, but hardly a whole tensor of them."""
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    marked = (tensor.contiguous().view(-1).view(torch.uint8) == _UNSET).view(-1, tensor.element_size()).all(1)
    return bool(marked.any() and (tensor.dtype not in (torch.uint8, torch.int8) or marked.all()))


@torch.no_grad()
def _initialise(name: str, layer: nn.Module, by_model: Any) -> None:
    own = next((getattr(layer, method) for method in _OWN_METHODS if hasattr(type(layer), method)), None)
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
