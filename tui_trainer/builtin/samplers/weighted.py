"""Sampling in proportion to given weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tui_trainer.builtin.arguments import flag
from tui_trainer.builtin.samplers.base import Indexes, Sampler, flat_array, for_samples_of, generator


class Weighted(Sampler):
    """Draws each sample in proportion to its weight. Without `replacement`, at most once in a pass."""

    def __init__(self, weights: Any, *, samples: int | None = None, replacement: bool = True) -> None:
        super().__init__(samples)
        self.weights = flat_array("weights", weights)
        self.replacement = flag("replacement", replacement)
        _require_drawable(self.weights)

    def length(self, dataset: Any) -> int:
        drawable = int(np.count_nonzero(self._weights_of(dataset)))
        if self.replacement:
            return super().length(dataset)
        if self.samples is not None and self.samples > drawable:
            raise ValueError(f"samples is {self.samples:,}, but only {drawable:,} have a weight above 0")
        return self.samples or drawable

    def order(self, dataset: Any, seed: int) -> Indexes:
        weights = self._weights_of(dataset)
        random, length = generator(seed), self.length(dataset)
        if self.replacement:
            return random.choice(len(weights), length, p=weights / weights.sum())
        # Exponential clocks that run at these rates ring in the order of successive weighted draws.
        candidates = np.flatnonzero(weights)
        times = random.standard_exponential(len(candidates)) / weights[candidates]
        return candidates[np.argsort(times, kind="stable")[:length]]

    def _weights_of(self, dataset: Any) -> NDArray[np.float64]:
        weights = for_samples_of(dataset, "weights", self.weights)
        _require_drawable(weights)
        return weights.astype(np.float64)


def _require_drawable(weights: NDArray[Any]) -> None:
    if weights.dtype.kind not in "biuf" or not np.isfinite(weights).all() or (weights < 0).any():
        raise ValueError("weights must be finite numbers of at least 0")
    if not weights.any():
        raise ValueError("no sample has a weight above 0")
