"""Class-balanced sampling."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from tui_trainer.builtin.samplers.base import (
    Indexes,
    Sampler,
    flat_array,
    for_samples_of,
    generator,
    unwrapped,
)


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
        self.labels = None if labels is None else flat_array("labels", labels)
        self.key = key
        self._last_read: tuple[Any, NDArray[Any]] | None = None
        # With loader workers the trainer replaces this, so that no sample is read in its own process.
        self.call_reader: Callable[[Callable[[], Any]], Any] = operator.call

    def order(self, dataset: Any, seed: int) -> Indexes:
        random = generator(seed)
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
            labels = _listed_labels(unwrapped(dataset)[0])
        if labels is not None:
            return for_samples_of(dataset, "labels", labels)
        # Reading every sample may take minutes, so it is done again only for another set or length.
        if (
            not self._last_read
            or self._last_read[0] is not dataset
            or len(self._last_read[1]) != len(dataset)
        ):
            key = 1 if self.key is None else self.key
            self._last_read = dataset, self.call_reader(functools.partial(_read_labels, dataset, key))
        return self._last_read[1]


def _listed_labels(dataset: Any) -> NDArray[Any] | None:
    listed = [getattr(dataset, name, None) for name in ("targets", "labels")]
    if type(dataset).__getitem__ is TensorDataset.__getitem__:
        listed += dataset.tensors[1:2]
    for labels in listed:
        if labels is not None and hasattr(labels, "__len__") and len(labels) == len(dataset):
            is_column = getattr(labels, "shape", None) == (len(dataset), 1)
            return flat_array("labels", labels.reshape(-1) if is_column else labels)
    return None


def _read_labels(dataset: Any, key: int | str) -> NDArray[Any]:
    return flat_array("labels", [_label(dataset[index], key) for index in range(len(dataset))])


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
