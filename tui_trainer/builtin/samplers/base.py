"""What the samplers share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset

from tui_trainer.builtin.arguments import whole_number

Indexes = NDArray[np.int64]


class Sampler:
    """A pass of `samples` indexes, by default as many as the data set has."""

    def __init__(self, samples: int | None = None) -> None:
        self.samples = None if samples is None else whole_number("samples", samples)

    def length(self, dataset: Any) -> int:
        return self.samples or len(dataset)


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed % 2**64)


def flat_array(name: str, values: Any) -> NDArray[Any]:
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} must be a flat list that is not empty, but has shape {list(array.shape)}")
    return array


def unwrapped(dataset: Any, size: int | None = None) -> tuple[Any, Indexes | None]:
    """The set inside any `Subset`s, or the first one of `size`, and where the samples lie in it.

    Configs describe the user's whole set, while a sampler gets what a validation share or a fold has left.
    """
    places = None
    while isinstance(dataset, Subset) and len(dataset) != size:
        indices = np.asarray(dataset.indices, dtype=np.int64)
        places = indices if places is None else indices[places]
        dataset = dataset.dataset
    return dataset, places


def for_samples_of(dataset: Any, name: str, values: NDArray[Any]) -> NDArray[Any]:
    """Of `values`, one for each sample of the whole set, those of the samples in `dataset`."""
    whole, places = unwrapped(dataset)
    if len(whole) != len(values):  # the user's own set may be a Subset
        whole, places = unwrapped(dataset, len(values))
    if len(whole) != len(values):
        raise ValueError(f"there are {len(values):,} {name}, but the data set has {len(whole):,} samples")
    return values if places is None else values[places]
