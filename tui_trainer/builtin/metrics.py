"""Metrics that pool exactly: each batch gives a tally, and a value comes from the tallies' total."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tui_trainer import BatchResult
from tui_trainer.builtin.arguments import positive_number, require

Mode = Literal["min", "max"] | None
Tally = Sequence[Tensor | float]


class Metric(ABC):
    """A figure that follows from sums over batches."""

    name: str
    mode: Mode = None
    needs_output = True
    evaluation_only = False

    def __init__(self, name: str | None = None) -> None:
        if name is not None:
            self.name = require("name", name, isinstance(name, str) and name, "text")

    @abstractmethod
    def tally(self, batch: BatchResult) -> Tally:
        """The batch's sums. It never reads from the device, which would stall every step."""

    def value(self, totals: list[float]) -> Any:
        """The figure, or several by name, from the flattened tallies added up over any number of batches."""
        return ratio(*totals)

    def tensors(self, batch: BatchResult) -> tuple[Tensor, Tensor]:
        output, target = batch.output, batch.target
        if not isinstance(output, Tensor) or not isinstance(target, Tensor):
            raise ValueError(
                f"{self.name} needs one tensor each as output and target, but got {type(output).__name__} "
                f"and {type(target).__name__}. A step function names them as `output` and `target`."
            )
        return output, target

    def elementwise(self, batch: BatchResult) -> tuple[Tensor, Tensor]:
        """Output and target in one shape. [N, 1] pairs with [N], and nothing is broadcast."""
        output, target = self.tensors(batch)
        if output.shape == target.shape:
            return output, target
        if output.squeeze().shape != target.squeeze().shape:
            raise ValueError(f"{self.name} compares element by element, but got {shapes(output, target)}")
        return output, target.reshape(output.shape)


def shapes(output: Tensor, target: Tensor) -> str:
    return f"an output of shape {list(output.shape)} and a target of shape {list(target.shape)}"


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def widened(values: Tensor) -> Tensor:
    """At least float32: in half precision, sums overflow and small differences vanish."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


class MSE(Metric):
    name = "mse"
    mode: Mode = "min"
    _of_error = staticmethod(torch.square)

    def tally(self, batch: BatchResult) -> Tally:
        output, target = map(widened, self.elementwise(batch))
        return self._of_error(output - target).sum(), output.numel()


class MAE(MSE):
    name = "mae"
    _of_error = staticmethod(torch.abs)


class PSNR(MSE):
    """The peak signal-to-noise ratio in decibels, for values that span `data_range`."""

    name = "psnr"
    mode = "max"

    def __init__(self, data_range: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name)
        self.data_range = positive_number("data_range", data_range)

    def value(self, totals: list[float]) -> float:
        error = ratio(*totals)
        return 20 * math.log10(self.data_range) - 10 * math.log10(error) if error else math.inf


class Perplexity(Metric):
    """The exponential of the mean loss, which must be a cross-entropy in nats."""

    name = "perplexity"
    mode = "min"
    needs_output = False

    def tally(self, batch: BatchResult) -> Tally:
        return widened(batch.loss) * batch.count, batch.count

    def value(self, totals: list[float]) -> float:
        try:
            return math.exp(ratio(*totals))
        except OverflowError:
            return math.inf


class LossStats(Metric):
    """The lowest and the highest batch loss, and the batch losses' standard deviation, weighted by count."""

    name = "loss_stats"
    needs_output = False

    def tally(self, batch: BatchResult) -> Tally:
        """Count, mean, summed squared deviation, min and max. Raw squares would cancel in rounding."""
        loss = widened(batch.loss)
        return batch.count, loss, 0.0, loss, loss

    def merge(self, a: list[float], b: list[float]) -> list[float]:
        (count_a, mean_a, squares_a, min_a, max_a), (count_b, mean_b, squares_b, min_b, max_b) = a, b
        if not count_a or not count_b:
            return list(a if count_a else b)
        count, gap = count_a + count_b, mean_b - mean_a
        squares = squares_a + squares_b + gap * gap * count_a * count_b / count
        if math.isnan(min_a) or math.isnan(min_b):  # min() and max() would keep a NaN or not by its place
            return [count, *[math.nan] * 4]
        return [count, mean_a + gap * count_b / count, squares, min(min_a, min_b), max(max_a, max_b)]

    def value(self, totals: list[float]) -> dict[str, float]:
        count, _, squares, lowest, highest = totals
        if not count:
            lowest = highest = math.nan
        deviation = math.sqrt(ratio(squares, count))
        return {f"{self.name}/min": lowest, f"{self.name}/max": highest, f"{self.name}/std": deviation}
