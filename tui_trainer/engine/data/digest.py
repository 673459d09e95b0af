"""Tells whether a stream gave the same batch again."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tui_trainer.engine.compute.nested import leaves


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
    for _, leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            hashed.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            hashed.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            hashed.update(ascii(leaf).encode())
    return hashed.hexdigest()


def _changes(batch: Any) -> int:
    return sum(
        leaf._version for _, leaf in leaves(batch) if isinstance(leaf, Tensor) and not leaf.is_inference()
    )
