"""Metrics from counts by class, pooled over all batches rather than averaged over them."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from tui_trainer.builtin.arguments import flag, one_of
from tui_trainer.builtin.metrics.base import Batch, Tally, ratio
from tui_trainer.builtin.metrics.classes import ClassMetric


class _CountingMetric(ClassMetric):
    def pairs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, int]:
        """Flat predictions and labels, which of them count, and the number of classes."""
        scores, labels = self.read(batch)
        labels = labels.flatten()
        counted = labels != self.ignore_index
        return scores.argmax(-1).flatten(), labels * counted, counted, scores.shape[-1]


def _histogram(bins: Tensor, counted: Tensor, size: int) -> Tensor:
    # torch.bincount would wait for the device, to size its result.
    return torch.zeros(size, dtype=torch.int64, device=bins.device).scatter_add_(0, bins, counted.long())


class _Score(_CountingMetric):
    """As in scikit-learn, 0/0 scores 0, and a class that is neither present nor predicted is left out."""

    def __init__(
        self,
        average: str = "macro",
        *,
        per_class: bool = False,
        class_dim: int | None = None,
        ignore_index: int = -100,
        threshold: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(class_dim=class_dim, ignore_index=ignore_index, threshold=threshold, name=name)
        self.average = one_of("average", average, "macro", "micro", "binary")
        self.per_class = flag("per_class", per_class)

    @abstractmethod
    def denominator(self, predicted: float, present: float) -> float:
        """What a class's hits are divided by."""

    def tally(self, batch: Batch) -> Tally:
        predictions, labels, counted, classes = self.pairs(batch)
        if self.average == "binary" and classes != 2:
            raise ValueError(f"{self.name} has average: binary, but there are {classes} classes")
        return (
            _histogram(labels, counted & (predictions == labels), classes),
            _histogram(predictions, counted, classes),
            _histogram(labels, counted, classes),
        )

    def value(self, totals: list[float]) -> float | dict[str, float]:
        classes = len(totals) // 3
        hits, predicted, present = totals[:classes], totals[classes : 2 * classes], totals[2 * classes :]
        scores = {
            index: self._score(hits[index], predicted[index], present[index])
            for index in range(classes)
            if predicted[index] or present[index]
        }
        if not scores:
            overall = math.nan
        elif self.average == "macro":
            overall = ratio(sum(scores.values()), len(scores))
        elif self.average == "micro":
            overall = self._score(sum(hits), sum(predicted), sum(present))
        else:
            overall = scores.get(1, 0.0)
        if not self.per_class:
            return overall
        return {self.name: overall} | {f"{self.name}/class_{index}": score for index, score in scores.items()}

    def _score(self, hits: float, predicted: float, present: float) -> float:
        return hits / self.denominator(predicted, present) if hits else 0.0


class Precision(_Score):
    """The share of a class's predictions that are right."""

    name = "precision"

    def denominator(self, predicted: float, present: float) -> float:
        return predicted


class Recall(_Score):
    """The share of a class's members that are found."""

    name = "recall"

    def denominator(self, predicted: float, present: float) -> float:
        return present


class F1(_Score):
    """The harmonic mean of precision and recall."""

    name = "f1"

    def denominator(self, predicted: float, present: float) -> float:
        return (predicted + present) / 2


class ConfusionMatrix(_CountingMetric):
    """Counts with a row for each true class and a column for each predicted one."""

    name = "confusion_matrix"
    mode = None
    evaluation_only = True

    def tally(self, batch: Batch) -> Tally:
        predictions, labels, counted, classes = self.pairs(batch)
        return (_histogram(labels * classes + predictions, counted, classes * classes),)

    def value(self, totals: list[float]) -> dict[str, float]:
        return {}

    def matrix(self, totals: list[float]) -> list[list[int]]:
        classes = math.isqrt(len(totals))
        return [[round(n) for n in totals[row * classes : (row + 1) * classes]] for row in range(classes)]
