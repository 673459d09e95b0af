"""Shares of correct predictions, in 0..1."""

from tui_trainer.builtin.arguments import finite_number, whole_number
from tui_trainer.builtin.metrics.base import Batch, Metric, Tally, ratio, widened
from tui_trainer.builtin.metrics.classes import ClassMetric
from tui_trainer.losses import has_a_label_for_each_sample


class Accuracy(ClassMetric):
    """The share of labels whose class has the highest score."""

    name = "accuracy"

    def tally(self, batch: Batch) -> Tally:
        scores, labels = self.read(batch)
        hits = scores.argmax(-1) == labels
        if self.ignore_index < 0 and has_a_label_for_each_sample(labels):
            return hits.count_nonzero(), labels.numel()
        counted = labels != self.ignore_index
        if self.ignore_index >= 0:  # a negative one is never predicted
            hits &= counted
        return hits.count_nonzero(), counted.count_nonzero()

    def value(self, totals: list[float]) -> float:
        return ratio(*totals)


class PixelAccuracy(Accuracy):
    """Accuracy over the pixels of [N, C, H, W] scores."""

    name = "pixel_accuracy"
    class_dim = 1


class TopK(Accuracy):
    """The share of labels whose class is among the `k` highest scores."""

    def __init__(
        self, k: int = 5, *, class_dim: int | None = None, ignore_index: int = -100, name: str | None = None
    ) -> None:
        self.k = whole_number("k", k)
        self.name = f"top{self.k}"
        super().__init__(class_dim=class_dim, ignore_index=ignore_index, name=name)

    def tally(self, batch: Batch) -> Tally:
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

    def tally(self, batch: Batch) -> Tally:
        output, target = map(widened, self.elementwise(batch))
        hits = (output > self.threshold) == (target > 0.5)
        counted = target != self.ignore_index
        return (hits & counted).count_nonzero(), counted.count_nonzero()

    def value(self, totals: list[float]) -> float:
        return ratio(*totals)
