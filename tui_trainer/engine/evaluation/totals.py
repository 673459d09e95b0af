"""Sums over batches, from which every logged mean follows. They add up over steps and ranks alike."""

import operator
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tui_trainer.engine.forward import BatchResult
from tui_trainer.errors import Refusal
from tui_trainer.nested import joined

_MOST_TENSORS = 256  # beyond that they are joined, as each takes far more memory than its number
Held = float | None  # None stands for a tensor


class Totals:
    __slots__ = ("count", "means", "samples", "tallies", "tokens")

    def __init__(self) -> None:
        self.count = 0.0
        self.samples = 0
        self.tokens = 0.0  # the part of `count` that is of tokens
        self.means: dict[str, tuple[float, float]] = {}  # by name: the mean, and the count behind it
        self.tallies: dict[str, list[float]] = {}  # by metric

    @property
    def loss(self) -> float:
        return self.means["loss"][0]

    def add(self, other: "Totals", metrics: Sequence[Any]) -> None:
        self.count += other.count
        self.samples += other.samples
        self.tokens += other.tokens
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
            raise _other_classes(metric)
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
            setattr(self, name, state.get(name, 0.0))  # older ones lack `tokens`


def combined(parts: Sequence[Totals], metrics: Sequence[Any]) -> Totals:
    totals, *others = parts
    for other in others:
        totals.add(other, metrics)
    return totals


class Pending:
    """Batches' figures that are still on the device, to be fetched in one read."""

    __slots__ = ("_batches", "_histograms", "_metrics", "_tensors")

    def __init__(self, metrics: Sequence[Any]) -> None:
        self._metrics = metrics
        self._batches: list[tuple[int, Held, bool, dict[str, Held], list[tuple[Any, list[Held]]]]] = []
        self._tensors: list[Tensor] = []  # those that the batches stand for, in their order
        self._histograms: dict[Any, Tensor] = {}  # by metric; too large to keep one for each batch

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, result: BatchResult) -> None:
        hold = self._hold
        count, tallies = hold(result.count), []
        means = {} if result.loss is None else {"loss": hold(result.loss)}
        for name, mean in result.scalars.items():
            means[name] = hold(mean)
        for metric in self._metrics:
            if (result.output if metric.needs_output else result.loss) is not None:
                tally = metric.tally(result)
                if getattr(tally[0], "ndim", 0) and not hasattr(metric, "merge"):
                    self._add_histogram(metric, torch.cat(tally))
                else:
                    tallies.append((metric, list(map(hold, tally))))
        of_tokens = result.count is not result.samples and _may_count_tokens(result)
        self._batches.append((result.samples, count, of_tokens, means, tallies))
        for turn in result.turns:
            self.add(turn)
        if len(self._tensors) > _MOST_TENSORS:
            self._tensors = [joined(self._tensors)]

    def _hold(self, figure: Any) -> Held:
        if not isinstance(figure, Tensor):
            return float(figure)
        self._tensors.append(figure)
        return None

    def _add_histogram(self, metric: Any, counts: Tensor) -> None:
        if (before := self._histograms.get(metric)) is not None and before.shape != counts.shape:
            raise _other_classes(metric)
        self._histograms[metric] = counts if before is None else before + counts

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._tensors, *self._histograms.values()]

    def totals(self, numbers: Iterator[float]) -> Totals:
        """`numbers` are the elements of `tensors`."""
        totals = Totals()
        for samples, count, of_tokens, means, tallies in self._batches:
            count = next(numbers) if count is None else count
            totals.count += count
            totals.samples += samples
            if of_tokens and count != samples:
                totals.tokens += count
            for name, mean in means.items():
                totals.add_mean(name, next(numbers) if mean is None else mean, count)
            for metric, tally in tallies:
                totals.add_tally(metric, [next(numbers) if item is None else item for item in tally])
        for metric, counts in self._histograms.items():
            totals.add_tally(metric, list(islice(numbers, len(counts))))
        return totals


def _may_count_tokens(result: BatchResult) -> bool:
    """With a label for each sample or each pixel, `count` is of classes' weights or of pixels."""
    target = result.target
    return not isinstance(target, Tensor) or (target.ndim < 3 and target.numel() != result.samples)


def _other_classes(metric: Any) -> Refusal:
    return Refusal(f"the metric {metric.name} saw batches with different numbers of classes")
