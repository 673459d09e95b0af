"""Metrics that need only the loss."""

import math

from tui_trainer.builtin.metrics.base import Batch, Metric, Tally, ratio, widened


class Perplexity(Metric):
    """The exponential of the mean loss, which must be a cross-entropy in nats."""

    name = "perplexity"
    mode = "min"
    needs_output = False

    def tally(self, batch: Batch) -> Tally:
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

    def tally(self, batch: Batch) -> Tally:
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
