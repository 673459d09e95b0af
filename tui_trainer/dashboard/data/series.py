"""A scalar over any number of steps, as a bounded summary that loses no extreme."""

from array import array

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Buckets are a table with a column for each bucket, and these rows.
FIRST, LAST, LOW, HIGH, TOTAL, COUNT, NON_FINITE = range(7)
NO_BUCKETS: Floats = np.empty((7, 0))

CAPACITY = 2048
LARGEST = 1e290  # leaves room to add up any number of values


def buckets_of(steps: Floats, values: Floats) -> Floats:
    """A bucket for each value."""
    finite = np.isfinite(values)
    kept = np.where(finite, values.clip(-LARGEST, LARGEST), np.nan)
    return np.array([steps, steps, kept, kept, np.where(finite, kept, 0.0), finite, ~finite])


def _summary(steps: Floats, values: Floats, stride: int) -> Floats:
    """Buckets of `stride` steps. Ordinary values need no bucket of their own first."""
    keys = np.floor(steps / stride)
    if not -LARGEST <= values.min() <= values.max() <= LARGEST:
        return merged(buckets_of(steps, values), keys)
    starts = _starts(keys)
    ends = np.append(starts[1:], len(keys))
    figures = (fold.reduceat(values, starts) for fold in (np.minimum, np.maximum, np.add))
    return np.array([steps[starts], steps[ends - 1], *figures, ends - starts, np.zeros(len(starts))])


def _starts(keys: Floats) -> NDArray[np.intp]:
    return np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1])))


def merged(buckets: Floats, keys: Floats) -> Floats:
    """Join neighbours that have the same key."""
    starts = _starts(keys)
    if len(starts) >= len(keys):
        return buckets
    joined = np.empty((7, len(starts)))
    joined[FIRST] = buckets[FIRST, starts]
    joined[LAST] = buckets[LAST, np.append(starts[1:], len(keys)) - 1]
    joined[LOW] = np.fmin.reduceat(buckets[LOW], starts)
    joined[HIGH] = np.fmax.reduceat(buckets[HIGH], starts)
    joined[TOTAL:] = np.add.reduceat(buckets[TOTAL:], starts, axis=1)
    return joined


class Series:
    """Steps come in rising order. Buckets are `stride` steps wide, and double when there are too many."""

    def __init__(self, buckets: Floats = NO_BUCKETS, stride: int = 1) -> None:
        self._buckets, self._stride = buckets, stride
        self._steps, self._values = array("d"), array("d")  # cheap to add to, and folded in when needed

    def extend(self, steps: "array[float]", values: "array[float]") -> None:
        self._steps += steps
        self._values += values

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)
        if len(self._steps) > CAPACITY:
            self.fold()

    def fold(self) -> None:
        if not self._steps:
            return
        fresh = _summary(np.frombuffer(self._steps), np.frombuffer(self._values), self._stride)
        self._steps, self._values = array("d"), array("d")
        buckets = np.concatenate((self._buckets, fresh), axis=1)
        while (buckets := merged(buckets, np.floor(buckets[FIRST] / self._stride))).shape[1] > CAPACITY:
            self._stride *= 2
        self._buckets = buckets

    @property
    def buckets(self) -> Floats:
        self.fold()
        return self._buckets

    @property
    def stride(self) -> int:
        self.fold()
        return self._stride

    def drop_from(self, step: int) -> None:
        self._buckets = self.buckets[:, self.buckets[FIRST] < step]
