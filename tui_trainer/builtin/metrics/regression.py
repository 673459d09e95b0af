"""Errors of real-valued outputs, pooled over all elements."""

import math

from torch import Tensor

from tui_trainer.builtin.arguments import finite_number
from tui_trainer.builtin.metrics.base import Batch, Metric, Mode, Tally, ratio, widened


class _MeanError(Metric):
    mode: Mode = "min"

    def errors(self, batch: Batch) -> Tensor:
        output, target = self.elementwise(batch)
        return widened(output) - widened(target)

    def value(self, totals: list[float]) -> float:
        return ratio(*totals)


class MAE(_MeanError):
    """The mean absolute error."""

    name = "mae"

    def tally(self, batch: Batch) -> Tally:
        errors = self.errors(batch)
        return errors.abs().sum(), errors.numel()


class MSE(_MeanError):
    """The mean squared error."""

    name = "mse"

    def tally(self, batch: Batch) -> Tally:
        errors = self.errors(batch)
        return errors.square().sum(), errors.numel()


class PSNR(MSE):
    """The peak signal-to-noise ratio in decibels, for values that span `data_range`."""

    name = "psnr"
    mode = "max"

    def __init__(self, data_range: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name)
        self.data_range = finite_number("data_range", data_range)
        if self.data_range <= 0:
            raise ValueError(f"data_range must be above 0, not {data_range!r}")

    def value(self, totals: list[float]) -> float:
        error = super().value(totals)
        return 20 * math.log10(self.data_range) - 10 * math.log10(error) if error else math.inf
