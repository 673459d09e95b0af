"""The one walk through batches and outputs: tuples, dicts, dataclasses and graphs, nested to any depth."""

import copy
import dataclasses
import functools
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def is_graph(value: Any) -> bool:
    """One of torch_geometric's, or a batch of them."""
    return hasattr(type(value), "edge_stores")


def items_of(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by index, key or field. None for anything else."""
    if isinstance(value, Tensor):
        return None
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.to_dict() if is_graph(value) else None


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that is no container, with the way to it, such as `[0]`, `['image']` or `.mask`."""
    if (items := items_of(value)) is None:
        yield path, value
        return
    for key, item in items.items():
        has_fields = isinstance(key, str) and not isinstance(value, Mapping)
        yield from leaves(item, f"{path}.{key}" if has_fields else f"{path}[{key!r}]")


def named_tensors(value: Any) -> Iterator[tuple[str, Tensor]]:
    return ((path, leaf) for path, leaf in leaves(value) if isinstance(leaf, Tensor))


def map_tensors(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy with `function` of each tensor, and of each batch class that moves itself. The rest stays."""
    kind = type(value)
    if isinstance(value, Tensor):
        return function(value)
    if kind is list or kind is tuple:
        return kind([map_tensors(item, function) for item in value])
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        moved = function(value.data)
        return value.to(moved.device)._replace(data=moved)
    if is_graph(value):
        return copy.copy(value).apply(lambda item: map_tensors(item, function))
    if (items := items_of(value)) is None:
        return function(value) if hasattr(kind, "to") and hasattr(kind, "pin_memory") else value
    return with_items(value, {key: map_tensors(item, function) for key, item in items.items()})


def with_items(value: Any, items: dict[Any, Any]) -> Any:
    """A container like this one, with other items under the keys of `items_of`."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(items.values())
    if isinstance(value, tuple):
        return kind(*items.values()) if hasattr(value, "_fields") else value
    if kind is dict or (isinstance(value, Mapping) and not isinstance(value, MutableMapping)):
        return items
    value = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, list | deque | MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)  # a dataclass may be frozen
    return value


def copied(batch: Any) -> Any:
    """For code that may change it in place."""

    def own(value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return value.detach().clone().requires_grad_(value.requires_grad) if is_tensor else copy.copy(value)

    return map_tensors(batch, own)


def digest(batch: Any) -> str:
    """Tells whether two batches are the same."""
    hashed = hashlib.blake2b(digest_size=8)
    for _, leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            hashed.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            hashed.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            hashed.update(ascii(leaf).encode())
    return hashed.hexdigest()


def batch_length(batch: Any) -> int | None:
    """The first tensor's first dimension. A graph has no rows to be cut into."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if isinstance(first, PackedSequence):
        return int(first.batch_sizes[0])
    if is_graph(first):
        return None
    return next((tensor.shape[0] for _, tensor in named_tensors(batch) if tensor.ndim), None)


def read_numbers(tensors: list[Tensor]) -> list[float]:
    """All elements of these tensors, in one read from the device."""
    numbers: list[float] = []
    for tensor in tensors:
        if tensor.ndim or not tensor.is_cpu:
            return joined(tensors).tolist()
        numbers.append(float(tensor.item()))  # there is nothing to wait for
    return numbers


def joined(tensors: list[Tensor]) -> Tensor:
    """All their elements as one vector, in the widest type, and on the device if one of them is there."""
    widest = _widest(next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device))
    parts = [tensor if tensor.device == widest.device else tensor.to(widest) for tensor in tensors]
    if any(part.ndim for part in parts):
        return torch.cat([widest.reshape(1), *(part.reshape(-1) for part in parts)])[1:]
    return torch.stack([widest, *parts])[1:]


@functools.cache
def _widest(device: torch.device) -> Tensor:
    """Joined to other tensors it gives them its type, which is quicker than converting each."""
    return torch.zeros((), device=device, dtype=torch.float32 if device.type == "mps" else torch.float64)


def tables_of(layer: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold its own parameters and buffers. They show an assignment, at a lookup's cost."""
    return layer._parameters, layer._buffers


def versions(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Differs after one of them was replaced or changed in place, and reads nothing from the device."""
    return [(id(tensor), tensor._version) for tensor in tensors]
