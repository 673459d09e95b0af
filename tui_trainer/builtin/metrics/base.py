"""What all built-in metrics share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

Mode = Literal["min", "max"] | None
Tally = Sequence[Tensor | float]


class Batch(Protocol):
    """One batch as a metric sees it. `loss` is a mean over `count` samples or tokens."""

    @property
    def output(self) -> Any: ...
    @property
    def target(self) -> Any: ...
    @property
    def loss(self) -> Tensor: ...
    @property
    def count(self) -> Tensor | int: ...


class Metric(ABC):
    """A figure that follows from sums over batches."""

    name: str
    mode: Mode = None
    needs_output = True
    evaluation_only = False

    def __init__(self, name: str | None = None) -> None:
        if name is not None:
            if not isinstance(name, str) or not name:
                raise ValueError(f"name must be text, not {name!r}")
            self.name = name

    @abstractmethod
    def tally(self, batch: Batch) -> Tally:
        """The batch's sums. It never reads from the device, which would stall every step."""

    @abstractmethod
    def value(self, totals: list[float]) -> float | dict[str, float]:
        """The figure, from the flattened tallies added up over any number of batches."""

    def tensors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        output, target = batch.output, batch.target
        if not isinstance(output, Tensor) or not isinstance(target, Tensor):
            raise ValueError(
                f"{self.name} needs one tensor each as output and target, but got {type(output).__name__} "
                f"and {type(target).__name__}. A step function names them as `output` and `target`."
            )
        return output, target

    def elementwise(self, batch: Batch) -> tuple[Tensor, Tensor]:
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
