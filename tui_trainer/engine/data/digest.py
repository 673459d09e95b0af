"""Tells whether a stream gave the same batch again."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Seen:
    """A batch as it was drawn. Hashing takes time, so it waits until a checkpoint asks."""

    __slots__ = ("_batch", "_changes")

    def __init__(self, batch: Any) -> None:
        self._batch, self._changes = batch, _changes(batch)

    def digest(self) -> str | None:
        """None if a step has changed the batch in place."""
        return digest(self._batch) if _changes(self._batch) == self._changes else None


def digest(batch: Any) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            hashed.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            hashed.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            hashed.update(ascii(leaf).encode())
    return hashed.hexdigest()


def _changes(batch: Any) -> int:
    return sum(
        leaf._version for leaf in _leaves(batch) if isinstance(leaf, Tensor) and not leaf.is_inference()
    )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _leaves(getattr(value, field.name))
    else:
        yield value
