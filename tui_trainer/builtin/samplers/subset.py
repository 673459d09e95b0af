"""Sampling from a part of the data set."""

from typing import Any

import numpy as np

from tui_trainer.builtin.arguments import finite_number, flag, whole_number
from tui_trainer.builtin.samplers.base import Indexes, Sampler, flat_array, generator, unwrapped


class SubsetSampler(Sampler):
    """The same part in each pass: the given `indices`, or so many `samples` or a `share`, picked by `seed`.

    `indices` count in the whole set, and those that a validation share or a fold holds are left out.
    """

    def __init__(
        self,
        indices: Any = None,
        *,
        samples: int | None = None,
        share: float | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        super().__init__(samples)
        if sum(choice is not None for choice in (indices, samples, share)) != 1:
            raise ValueError("give exactly one of indices, samples and share")
        self.indices = None if indices is None else flat_array("indices", indices)
        if self.indices is not None and (self.indices.dtype.kind not in "iu" or self.indices.min() < 0):
            raise ValueError("indices must be whole numbers of at least 0")
        if share is not None and not 0 < finite_number("share", share) <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share!r}")
        self.share = share
        self.seed = whole_number("seed", seed, minimum=0)
        self.shuffle = flag("shuffle", shuffle)

    def length(self, dataset: Any) -> int:
        if self.indices is not None:
            return len(_located(self.indices, dataset))
        if self.share is not None:
            return max(1, round(self.share * len(dataset)))
        if super().length(dataset) > len(dataset):
            raise ValueError(f"samples is {self.samples:,}, but the data set has only {len(dataset):,}")
        return super().length(dataset)

    def order(self, dataset: Any, seed: int) -> Indexes:
        if self.indices is not None:
            part = _located(self.indices, dataset)
        else:
            part = np.sort(generator(self.seed).choice(len(dataset), self.length(dataset), replace=False))
        return generator(seed).permutation(part) if self.shuffle else part


def _located(indices: Indexes, dataset: Any) -> Indexes:
    """Where in `dataset` the whole set's samples at `indices` are, for those that it has."""
    whole, places = unwrapped(dataset)
    if indices.max() >= len(whole):
        raise ValueError(f"indices go up to {indices.max():,}, but the data set has {len(whole):,} samples")
    if places is None:
        return indices.astype(np.int64)
    kept = indices[np.isin(indices, places)]
    if not len(kept):
        raise ValueError("none of the indices is in this part of the data set")
    by_place = np.argsort(places)
    return by_place[np.searchsorted(places, kept, sorter=by_place)]
