"""Samplers: `length(dataset)` is the size of a pass, and `order(dataset, seed)` its indexes.

An order depends on nothing but the data set and the seed, so a pass can be taken up again anywhere.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from tui_trainer.builtin.arguments import finite_number, flag, require, whole_number

Indexes = NDArray[np.int64]


class Sampler:
    """A pass of `samples` indexes, by default as many as the data set has."""

    def __init__(self, samples: int | None = None) -> None:
        self.samples = None if samples is None else whole_number("samples", samples)

    def length(self, dataset: Any) -> int:
        return self.samples or len(dataset)


class Balanced(Sampler):
    """Each class gets an equal part of a pass, and repeats a member only when all have had their turn.

    The classes are `labels`, else each sample's item `key`, else the set's `targets` or `labels`, else each
    sample's second item.
    """

    def __init__(
        self, labels: Any = None, *, key: int | str | None = None, samples: int | None = None
    ) -> None:
        super().__init__(samples)
        if labels is not None and key is not None:
            raise ValueError("give either labels or key, not both")
        self.labels = None if labels is None else _flat_array("labels", labels)
        self.key = key
        self._read_from: Any = None
        self._read: NDArray[Any] = np.empty(0)
        # With loader workers the trainer replaces this, so that no sample is read in its own process.
        self.call_reader: Callable[[Callable[[], Any]], Any] = operator.call

    def order(self, dataset: Any, seed: int) -> Indexes:
        random = default_rng(seed)
        labels = self._labels_of(dataset)
        if labels.dtype.kind == "f" and (labels != labels.round()).any():
            raise ValueError("Balanced needs classes as labels, but these have fractions")
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        shuffled = random.permutation(len(labels))
        members = np.split(shuffled[np.argsort(classes[shuffled], kind="stable")], sizes.cumsum()[:-1])
        each, spare = divmod(self.length(dataset), len(members))
        quotas = each + (random.permutation(len(members)) < spare)
        order = np.concatenate([np.resize(*pair) for pair in zip(members, quotas, strict=True)])
        random.shuffle(order)
        return order

    def _labels_of(self, dataset: Any) -> NDArray[Any]:
        labels = self.labels
        if labels is None and self.key is None:
            labels = _listed_labels(_unwrapped(dataset)[0])
        if labels is not None:
            return _for_samples_of(dataset, "labels", labels)
        # Reading every sample may take minutes, so it is done again only for another set or length.
        if dataset is not self._read_from or len(self._read) != len(dataset):
            key = 1 if self.key is None else self.key
            self._read_from, self._read = dataset, self.call_reader(partial(_read_labels, dataset, key))
        return self._read


def _listed_labels(dataset: Any) -> NDArray[Any] | None:
    listed = [getattr(dataset, name, None) for name in ("targets", "labels")]
    if type(dataset).__getitem__ is TensorDataset.__getitem__:
        listed += dataset.tensors[1:2]
    for labels in listed:
        if labels is not None and hasattr(labels, "__len__") and len(labels) == len(dataset):
            is_column = getattr(labels, "shape", None) == (len(dataset), 1)
            return _flat_array("labels", labels.reshape(-1) if is_column else labels)
    return None


def _read_labels(dataset: Any, key: int | str) -> NDArray[Any]:
    return _flat_array("labels", [_label(dataset[index], key) for index in range(len(dataset))])


def _label(sample: Any, key: int | str) -> Any:
    if isinstance(sample, Tensor | np.ndarray):
        raise ValueError("the samples are bare tensors, with no class to balance by: set `labels`")
    try:
        label = sample[key]
    except (LookupError, TypeError):
        raise ValueError(f"a sample has no item {key!r} to balance by: set `key` or `labels`") from None
    if isinstance(label, Tensor | np.ndarray):
        if len(label.reshape(-1)) != 1:
            raise ValueError(f"Balanced needs one class a sample, but a label has shape {list(label.shape)}")
        return label.item()
    return label


class Weighted(Sampler):
    """Draws each sample in proportion to its weight. Without `replacement`, at most once in a pass."""

    def __init__(self, weights: Any, *, samples: int | None = None, replacement: bool = True) -> None:
        super().__init__(samples)
        self.weights = _drawable(_flat_array("weights", weights))
        self.replacement = flag("replacement", replacement)

    def length(self, dataset: Any) -> int:
        drawable = int(np.count_nonzero(self._weights_of(dataset)))
        if self.replacement:
            return super().length(dataset)
        if self.samples is not None and self.samples > drawable:
            raise ValueError(f"samples is {self.samples:,}, but only {drawable:,} have a weight above 0")
        return self.samples or drawable

    def order(self, dataset: Any, seed: int) -> Indexes:
        weights = self._weights_of(dataset)
        random, length = default_rng(seed), self.length(dataset)
        if self.replacement:
            return random.choice(len(weights), length, p=weights / weights.sum())
        # Exponential clocks that run at these rates ring in the order of successive weighted draws.
        candidates = np.flatnonzero(weights)
        times = random.standard_exponential(len(candidates)) / weights[candidates]
        return candidates[np.argsort(times, kind="stable")[:length]]

    def _weights_of(self, dataset: Any) -> NDArray[np.float64]:
        return _drawable(_for_samples_of(dataset, "weights", self.weights))


def _drawable(weights: NDArray[Any]) -> NDArray[np.float64]:
    if weights.dtype.kind not in "biuf" or not np.isfinite(weights).all() or (weights < 0).any():
        raise ValueError("weights must be finite numbers of at least 0")
    if not weights.any():
        raise ValueError("no sample has a weight above 0")
    return weights.astype(np.float64)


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
        self.indices = None if indices is None else _flat_array("indices", indices)
        if self.indices is not None and (self.indices.dtype.kind not in "iu" or self.indices.min() < 0):
            raise ValueError("indices must be whole numbers of at least 0")
        is_share = share is None or 0 < finite_number("share", share) <= 1
        self.share = require("share", share, is_share, "above 0 and at most 1")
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
            part = np.sort(default_rng(self.seed).choice(len(dataset), self.length(dataset), replace=False))
        return default_rng(seed).permutation(part) if self.shuffle else part


def _located(indices: Indexes, dataset: Any) -> Indexes:
    """Where in `dataset` the whole set's samples at `indices` are, for those that it has."""
    whole, places = _unwrapped(dataset)
    if indices.max() >= len(whole):
        raise ValueError(f"indices go up to {indices.max():,}, but the data set has {len(whole):,} samples")
    if places is None:
        return indices.astype(np.int64)
    kept = indices[np.isin(indices, places)]
    if not len(kept):
        raise ValueError("none of the indices is in this part of the data set")
    by_place = np.argsort(places)
    return by_place[np.searchsorted(places, kept, sorter=by_place)]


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
        self._key = default_rng(seed).integers(2**64, dtype=np.uint64)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, where: int | slice) -> Any:
        if not isinstance(where, slice):
            position = self._positions[where]
            return int(self[position : position + 1][0])
        span = self._positions[where]
        # SplitMix64 (Steele, Lea and Flood), which relies on products that wrap around.
        bits = np.arange(span.start, span.stop, span.step).astype(np.uint64)
        bits = bits * np.uint64(0x9E3779B97F4A7C15) + self._key
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return ((bits ^ (bits >> np.uint64(31))) % self._limit).astype(np.int64)


def _flat_array(name: str, values: Any) -> NDArray[Any]:
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} must be a flat list that is not empty, but has shape {list(array.shape)}")
    return array


def _unwrapped(dataset: Any, size: int | None = None) -> tuple[Any, Indexes | None]:
    """The set inside any `Subset`s, or the first one of `size`, and where the samples lie in it.

    Configs describe the user's whole set, while a sampler gets what a validation share or a fold has left.
    """
    places = None
    while isinstance(dataset, Subset) and len(dataset) != size:
        indices = np.asarray(dataset.indices, dtype=np.int64)
        places = indices if places is None else indices[places]
        dataset = dataset.dataset
    return dataset, places


def _for_samples_of(dataset: Any, name: str, values: NDArray[Any]) -> NDArray[Any]:
    """Of `values`, one for each sample of the whole set, those of the samples in `dataset`."""
    whole, places = _unwrapped(dataset)
    if len(whole) != len(values):  # the user's own set may be a Subset
        whole, places = _unwrapped(dataset, len(values))
    if len(whole) != len(values):
        raise ValueError(f"there are {len(values):,} {name}, but the data set has {len(whole):,} samples")
    return values if places is None else values[places]
