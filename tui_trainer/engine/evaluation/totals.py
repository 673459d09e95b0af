"""Sums over batches, from which every logged mean follows. They add up over steps and ranks alike."""

import operator
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from tui_trainer.engine.forward import BatchResult
from tui_trainer.errors import Refusal
from tui_trainer.nested import read_numbers


class Totals:
    __slots__ = ("count", "means", "samples", "tallies")

    def __init__(self) -> None:
        self.count = 0.0
        self.samples = 0
        self.means: dict[str, tuple[float, float]] = {}  # by name: the mean, and the count behind it
        self.tallies: dict[str, list[float]] = {}  # by metric

    @property
    def loss(self) -> float:
        return self.means["loss"][0]

    def add(self, other: "Totals", metrics: Sequence[Any]) -> None:
        self.count += other.count
        self.samples += other.samples
        for name, (mean, count) in other.means.items():
            self.add_mean(name, mean, count)
        for metric in metrics:
            if (tally := other.tallies.get(metric.name)) is not None:
                self.add_tally(metric, tally)

    def add_mean(self, name: str, mean: float, count: float) -> None:
        if (before := self.means.get(name)) is None or not before[1]:
            self.means[name] = (mean, count)
        elif count:
            total = before[1] + count
            self.means[name] = ((before[0] * before[1] + mean * count) / total, total)

    def add_tally(self, metric: Any, tally: list[float]) -> None:
        if (before := self.tallies.get(metric.name)) is None:
            self.tallies[metric.name] = tally
        elif hasattr(metric, "merge"):
            self.tallies[metric.name] = metric.merge(before, tally)
        elif len(before) != len(tally):
            raise Refusal(f"the metric {metric.name} saw batches with different numbers of classes")
        else:
            self.tallies[metric.name] = list(map(operator.add, before, tally))

    def values(self, split: str, metrics: Sequence[Any]) -> dict[str, float]:
        values = {f"{split}/{name}": mean for name, (mean, count) in self.means.items() if count}
        for metric in metrics:
            if (tally := self.tallies.get(metric.name)) is not None:
                value = metric.value(tally)
                if isinstance(value, dict):
                    values.update({f"{split}/{name}": item for name, item in value.items()})
                else:
                    values[f"{split}/{metric.name}"] = value
        return values

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.__slots__:
            setattr(self, name, state[name])


def combined(parts: Sequence[Totals], metrics: Sequence[Any]) -> Totals:
    totals, *others = parts
    for other in others:
        totals.add(other, metrics)
    return totals


class Pending:
    """Batches' figures that are still on the device, to be fetched together."""

    __slots__ = ("_batches", "_metrics")

    def __init__(self, metrics: Sequence[Any]) -> None:
        self._metrics = metrics
        self._batches: list[tuple[int, Any, dict[str, Any], list[tuple[Any, Sequence[Any]]]]] = []

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, result: BatchResult) -> None:
        means = result.scalars if result.loss is None else {"loss": result.loss, **result.scalars}
        tallies = []
        for metric in self._metrics:
            if metric.needs_output and result.output is None:
                raise Refusal(
                    f"the metric {metric.name} needs the step function to return `output` and `target`"
                )
            if metric.needs_output or result.loss is not None:
                tallies.append((metric, metric.tally(result)))
        self._batches.append((result.samples, result.count, means, tallies))

    def read_into(self, totals: Totals, *extra: Tensor) -> list[float]:
        """One read from the device. Returns the values of `extra`."""
        batches, self._batches = self._batches, []
        tensors = list(extra)
        for _, count, means, tallies in batches:
            items = (count, *means.values(), *(item for _, tally in tallies for item in tally))
            tensors += [item for item in items if isinstance(item, Tensor)]
        numbers = iter(read_numbers(tensors))
        extra_values = [next(numbers) for _ in extra]
        for samples, count, means, tallies in batches:
            count = next(numbers) if isinstance(count, Tensor) else float(count)
            totals.count += count
            totals.samples += samples
            for name, mean in means.items():
                totals.add_mean(name, next(numbers) if isinstance(mean, Tensor) else float(mean), count)
            for metric, tally in tallies:
                totals.add_tally(metric, _flattened(tally, numbers))
        return extra_values


def _flattened(tally: Sequence[Any], numbers: Iterator[float]) -> list[float]:
    flat: list[float] = []
    for item in tally:
        if isinstance(item, Tensor):
            flat.extend(islice(numbers, item.numel()))
        else:
            flat.append(float(item))
    return flat
