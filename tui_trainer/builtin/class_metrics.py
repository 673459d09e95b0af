"""Metrics of classifiers. Counts are pooled over all batches, rather than scores averaged over them."""

import math
import operator

import torch
from torch import Tensor

from tui_trainer import BatchResult
from tui_trainer.builtin.arguments import finite_number, flag, one_of, whole_number
from tui_trainer.builtin.metrics import Metric, Mode, Tally, shapes, widened
from tui_trainer.losses import are_few


class ClassMetric(Metric):
    """A metric of scores by class against indexes, one-hot or soft targets.

    A single score stands for two classes, and picks class 1 when it is above `threshold`.
    """

    mode: Mode = "max"
    class_dim: int | None = None

    def __init__(
        self,
        *,
        class_dim: int | None = None,
        ignore_index: int = -100,
        threshold: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if class_dim is not None:
            self.class_dim = whole_number("class_dim", class_dim, minimum=None)
        self.ignore_index = whole_number("ignore_index", ignore_index, minimum=None)
        self.threshold = finite_number("threshold", threshold)
        self._inferred_dim: int | None = None

    def read(self, batch: BatchResult) -> tuple[Tensor, Tensor]:
        """Scores with at least two classes in their last dimension, and int64 labels of the other ones."""
        output, target = self.tensors(batch)
        if not output.is_floating_point():
            raise ValueError(f"{self.name} needs scores as the output, but got {output.dtype} values")
        has_rows = self.class_dim in (None, 1, -1) and output.ndim == 2 and output.shape[1] > 1
        if has_rows and target.dtype is torch.int64 and target.shape == output.shape[:1]:
            return output, target  # the usual case, which takes no torch call to read
        if output.ndim <= 1:
            output = output.reshape(-1, 1)
        dim = self._find_class_dim(output, target)
        scores = output.movedim(dim, -1)
        if target.ndim == output.ndim:
            target = target.movedim(dim, -1)
            target = target.squeeze(-1) if target.shape[-1] == 1 else widened(target).argmax(-1)
        if scores.shape[-1] == 1:
            # Ties go to the first class, so class 1 needs a score above the threshold.
            scores = widened(scores)
            scores = torch.cat([torch.full_like(scores, self.threshold), scores], -1)
        return scores, (target.round() if target.is_floating_point() else target).long()

    def pairs(self, batch: BatchResult) -> tuple[Tensor, Tensor, Tensor, int]:
        """Flat predictions and labels, which of them count, and the number of classes."""
        scores, labels = self.read(batch)
        labels = labels.flatten()
        counted = labels != self.ignore_index
        return scores.argmax(-1).flatten(), labels * counted, counted, scores.shape[-1]

    def _find_class_dim(self, output: Tensor, target: Tensor) -> int:
        named = (1, -1) if self.class_dim is None else (self.class_dim,)
        candidates = {dim % output.ndim for dim in named if -output.ndim <= dim < output.ndim}
        fitting = [dim for dim in candidates if _fits(output.shape, target.shape, dim)]
        if not fitting:
            where = "" if self.class_dim is None else f" with class_dim {self.class_dim}"
            raise ValueError(f"{self.name} cannot pair {shapes(output, target)}{where}")
        if len(fitting) > 1 and output.shape == target.shape:
            fitting = [dim for dim in fitting if output.shape[dim] == 1][:1] or fitting  # a binary mask
        if len(fitting) == 1:
            self._inferred_dim = fitting[0]
        # A batch whose length happens to equal the number of classes goes the way of those before it.
        if self._inferred_dim is None or self._inferred_dim not in fitting:
            raise ValueError(
                f"{self.name} cannot tell which dimension holds the classes, given {shapes(output, target)}. "
                "Set its class_dim to 1 or -1."
            )
        return self._inferred_dim


def _fits(output: torch.Size, target: torch.Size, dim: int) -> bool:
    before, after = output[:dim], output[dim + 1 :]
    return target in ((*before, *after), (*before, 1, *after), output)


class Accuracy(ClassMetric):
    name = "accuracy"

    def tally(self, batch: BatchResult) -> Tally:
        scores, labels = self.read(batch)
        if self.ignore_index < 0 and are_few(labels):
            guesses, truths = scores.argmax(-1).tolist(), labels.tolist()
            return sum(map(operator.eq, guesses, truths)), len(truths) - truths.count(self.ignore_index)
        hits, counted = scores.argmax(-1) == labels, labels != self.ignore_index
        if self.ignore_index >= 0:  # a negative one is never predicted
            hits &= counted
        return hits.count_nonzero(), counted.count_nonzero()


class PixelAccuracy(Accuracy):
    name = "pixel_accuracy"
    class_dim = 1  # [N, C, H, W]


class TopK(Accuracy):
    """The share of labels whose class is among the `k` highest scores."""

    def __init__(
        self, k: int = 5, *, class_dim: int | None = None, ignore_index: int = -100, name: str | None = None
    ) -> None:
        self.k = whole_number("k", k)
        self.name = f"top{self.k}"
        super().__init__(class_dim=class_dim, ignore_index=ignore_index, name=name)

    def tally(self, batch: BatchResult) -> Tally:
        scores, labels = self.read(batch)
        if self.k > scores.shape[-1]:
            raise ValueError(f"{self.name} has k = {self.k}, but there are only {scores.shape[-1]} classes")
        hits = (scores.topk(self.k, sorted=False).indices == labels.unsqueeze(-1)).any(-1)
        counted = labels != self.ignore_index
        return (hits & counted).count_nonzero(), counted.count_nonzero()


class BinaryAccuracy(Metric):
    """Accuracy where each element is a yes or no of its own: one logit, several labels, or a mask."""

    name = "binary_accuracy"
    mode = "max"

    def __init__(self, *, threshold: float = 0.0, ignore_index: int = -100, name: str | None = None) -> None:
        super().__init__(name)
        self.threshold = finite_number("threshold", threshold)
        self.ignore_index = whole_number("ignore_index", ignore_index, minimum=None)

    def tally(self, batch: BatchResult) -> Tally:
        output, target = map(widened, self.elementwise(batch))
        hits = (output > self.threshold) == (target > 0.5)
        counted = target != self.ignore_index
        return (hits & counted).count_nonzero(), counted.count_nonzero()


def _histogram(bins: Tensor, counted: Tensor, size: int) -> Tensor:
    # torch.bincount would wait for the device, to size its result.
    return torch.zeros(size, dtype=torch.int64, device=bins.device).scatter_add_(0, bins, counted.long())


class _Score(ClassMetric):
    """As in scikit-learn, 0/0 scores 0, and a class that is neither present nor predicted is left out."""

    of_predicted: float  # hits are divided by this part of the predictions, and the rest of the members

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

    def tally(self, batch: BatchResult) -> Tally:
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
            overall = sum(scores.values()) / len(scores)
        elif self.average == "micro":
            overall = self._score(sum(hits), sum(predicted), sum(present))
        else:
            overall = scores.get(1, 0.0)
        if not self.per_class:
            return overall
        return {self.name: overall} | {f"{self.name}/class_{index}": score for index, score in scores.items()}

    def _score(self, hits: float, predicted: float, present: float) -> float:
        return hits / (self.of_predicted * predicted + (1 - self.of_predicted) * present) if hits else 0.0


class Precision(_Score):
    name = "precision"
    of_predicted = 1.0


class Recall(_Score):
    name = "recall"
    of_predicted = 0.0


class F1(_Score):
    name = "f1"
    of_predicted = 0.5


class ConfusionMatrix(ClassMetric):
    """Counts with a row for each true class and a column for each predicted one."""

    name = "confusion_matrix"
    mode = None
    evaluation_only = True

    def tally(self, batch: BatchResult) -> Tally:
        predictions, labels, counted, classes = self.pairs(batch)
        return (_histogram(labels * classes + predictions, counted, classes * classes),)

    def value(self, totals: list[float]) -> dict[str, float]:
        return {}

    def matrix(self, totals: list[float]) -> list[list[int]]:
        classes = math.isqrt(len(totals))
        return [[round(n) for n in totals[row * classes : (row + 1) * classes]] for row in range(classes)]
