"""Reads scores and labels out of the shapes that classifiers use."""

import torch
from torch import Tensor

from tui_trainer.builtin.arguments import finite_number, whole_number
from tui_trainer.builtin.metrics.base import Batch, Metric, Mode, shapes, widened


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

    def read(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Scores with at least two classes in their last dimension, and int64 labels of the other ones."""
        output, target = self.tensors(batch)
        if not output.is_floating_point():
            raise ValueError(f"{self.name} needs scores as the output, but got {output.dtype} values")
        if self.class_dim in (None, 1, -1) and _is_plain(output, target):
            return output, target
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

    def _find_class_dim(self, output: Tensor, target: Tensor) -> int:
        if self.class_dim is None:
            candidates = {1, output.ndim - 1}
        else:
            candidates = (
                {self.class_dim % output.ndim} if -output.ndim <= self.class_dim < output.ndim else set()
            )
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


def _is_plain(output: Tensor, target: Tensor) -> bool:
    """[N, C] against N indexes: the usual case, which takes no torch call to read."""
    shape = output.shape
    return len(shape) == 2 and shape[1] > 1 and target.dtype is torch.int64 and target.shape == shape[:1]


def _fits(output: torch.Size, target: torch.Size, dim: int) -> bool:
    before, after = output[:dim], output[dim + 1 :]
    return target in ((*before, *after), (*before, 1, *after), output)
