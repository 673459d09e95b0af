"""One loss over each moment of a sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.builtin.arguments import flag, whole_number
from tui_trainer.builtin.losses.wrapping import built_loss, named_scalars
from tui_trainer.losses import Loss, adapt_loss


class SequenceLoss(nn.Module):
    """The sum of `loss` over the output's slices along `time_dim`.

    The target has a time axis too, or is the same for each slice; then metrics see the last slice. The shapes
    tell which, unless `same_target` does.
    """

    def __init__(self, loss: Loss, time_dim: int = 1, same_target: bool | None = None) -> None:
        super().__init__()
        self.loss = built_loss("loss", loss)
        self.time_dim = whole_number("time_dim", time_dim, minimum=None)
        self.same_target = None if same_target is None else flag("same_target", same_target)
        self._call = adapt_loss(self.loss, padded=True)  # late slices may hold nothing but padding
        self._needs_classes = any(isinstance(one, nn.CrossEntropyLoss | nn.NLLLoss) for one in self.modules())

    def forward(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        dim = self._time_dim_of(output)
        slices = output.unbind(dim)
        same = _suits_one_slice(target, slices[0]) if self.same_target is None else self.same_target
        targets = [target] * len(slices) if same else _target_slices(target, output, dim)
        if output.ndim == 2 and dim == 1 and self._needs_classes:
            raise ValueError(_without_time(output))
        try:
            results = [self._call(*pair, batch, context) for pair in zip(slices, targets, strict=True)]
        except (RuntimeError, IndexError) as error:
            if output.ndim > 2 or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(f"{_without_time(output)} The loss said: {error}") from error
        last = results[-1]
        summed = {key: _sum_over_time(results, key) for key in ("loss", *named_scalars(last))}
        summed["count"] = len(slices[0]) if slices[0].ndim else 1
        if same:
            summed |= {"output": last.get("output", slices[-1]), "target": last.get("target", target)}
        else:
            summed |= {key: _restacked(results, key, dim) for key in ("output", "target") if key in last}
        return summed

    def _time_dim_of(self, output: Any) -> int:
        if not isinstance(output, Tensor):
            raise ValueError(f"SequenceLoss needs one tensor from the model, but got {type(output).__name__}")
        if not -output.ndim <= self.time_dim < output.ndim or not output.shape[self.time_dim]:
            raise ValueError(f"an output of shape {list(output.shape)} has no slices along {self.time_dim}")
        return self.time_dim % output.ndim


def _without_time(output: Tensor) -> str:
    return (
        f"SequenceLoss needs a time axis, as in [N, T, C], but the model's output has the shape "
        f"{list(output.shape)}. For one output a sample, use the loss without SequenceLoss."
    )


def _suits_one_slice(target: Any, one_slice: Tensor) -> bool:
    if not isinstance(target, Tensor) or target.ndim < one_slice.ndim:
        return True
    # With as many dimensions as a slice, whole numbers are class indexes over time, whatever the sizes.
    return target.shape == one_slice.shape and (target.is_floating_point() or target.ndim <= 1)


def _target_slices(target: Any, output: Tensor, dim: int) -> Sequence[Tensor]:
    if not isinstance(target, Tensor):
        raise ValueError(f"SequenceLoss can slice only a tensor, but the target is {type(target).__name__}")
    # Class indexes lack the dimension that follows the batch's in each slice.
    target_dim = dim - 1 if target.ndim < output.ndim and dim > 1 else dim
    if target_dim >= target.ndim or target.shape[target_dim] != output.shape[dim]:
        raise ValueError(
            f"an output of shape {list(output.shape)} has {output.shape[dim]} slices along {dim}, but a "
            f"target of shape {list(target.shape)} has not. Check time_dim, or set same_target: true."
        )
    return target.unbind(target_dim)


def _restacked(results: list[dict[str, Any]], key: str, dim: int) -> Tensor:
    parts = [result[key] for result in results]
    return torch.stack(parts, min(dim, parts[0].ndim))


def _sum_over_time(results: list[dict[str, Any]], key: str) -> Any:
    if not isinstance(results[-1][key], Tensor):  # a plain number is a setting, such as a weight
        return results[-1][key]
    return torch.stack([result[key] for result in results if key in result]).sum()
