"""Uniform sampling for sets too large to shuffle."""

from typing import Any, overload

import numpy as np

from tui_trainer.builtin.samplers.base import Indexes, Sampler, generator


class WithReplacement(Sampler):
    """Independent uniform draws, in constant memory whatever the size of the set or the pass."""

    def order(self, dataset: Any, seed: int) -> "Draws":
        return Draws(self.length(dataset), len(dataset), seed)


class Draws:
    """`length` numbers below `limit`. Each is a hash of its position, so a slice needs none before it."""

    def __init__(self, length: int, limit: int, seed: int) -> None:
        if limit < 1:
            raise ValueError("there is nothing to draw from an empty data set")
        self._positions = range(length)
        self._limit = np.uint64(limit)
        self._key = generator(seed).integers(2**64, dtype=np.uint64)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, where: int) -> int: ...
    @overload
    def __getitem__(self, where: slice) -> Indexes: ...
    def __getitem__(self, where: int | slice) -> int | Indexes:
        if not isinstance(where, slice):
            position = self._positions[where]
            return int(self[position : position + 1][0])
        span = self._positions[where]
        # SplitMix64 (Steele, Lea and Flood), which relies on products that wrap around.
        bits = np.arange(span.start, span.stop, span.step).astype(np.uint64)
        bits = bits * np.uint64(0x9E3779B97F4A7C15) + self._key
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        indexes: Indexes = ((bits ^ (bits >> np.uint64(31))) % self._limit).astype(np.int64)
        return indexes
