"""Tensors inside tuples, dicts and dataclasses, nested to any depth. All else passes through."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(value: Any, function: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        return function(value)
    if kind is list or kind is tuple:
        return kind([map_tensors(item, function) for item in value])
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        moved = function(value.data)
        return value.to(moved.device)._replace(data=moved)
    if isinstance(value, Mapping):
        mapped = {key: map_tensors(item, function) for key, item in value.items()}
        if kind is dict or not isinstance(value, MutableMapping):
            return mapped
        value = copy.copy(value)
        for key, item in mapped.items():
            value[key] = item
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*(map_tensors(item, function) for item in value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_tensors(getattr(value, field.name), function))
    elif hasattr(kind, "to") and hasattr(kind, "pin_memory"):  # a batch class, such as a graph
        return function(value)
    return value


def named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the way to it, such as `[0]` or `['image']`."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{path}[{index}]")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{path}[{key!r}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from named_tensors(getattr(value, field.name), f"{path}.{field.name}")


def batch_length(batch: Any) -> int | None:
    """The first tensor's first dimension."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if isinstance(first, PackedSequence):
        return int(first.batch_sizes[0])
    if isinstance(first, Tensor) and first.ndim:
        return first.shape[0]
    return next((tensor.shape[0] for _, tensor in named_tensors(batch) if tensor.ndim), None)


def read_numbers(tensors: list[Tensor]) -> list[float]:
    """All elements of these tensors, in one read from the device."""
    if all(tensor.is_cpu and not tensor.ndim for tensor in tensors):  # there is nothing to wait for
        return [float(tensor.item()) for tensor in tensors]
    device = tensors[0].device
    parts = [tensor if tensor.device == device else tensor.to(_widest(device)) for tensor in tensors]
    if any(part.ndim for part in parts):
        joined = torch.cat([_widest(device).reshape(1), *(part.reshape(-1) for part in parts)])
    else:
        joined = torch.stack([_widest(device), *parts])
    numbers: list[float] = joined.tolist()
    return numbers[1:]


@functools.cache
def _widest(device: torch.device) -> Tensor:
    """Joined to other tensors it gives them its type, which is quicker than converting each."""
    return torch.zeros((), device=device, dtype=torch.float32 if device.type == "mps" else torch.float64)
