"""The gradients of a step: the backward pass, their norm, and fp16's loss scale."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tui_trainer.engine.compute.shards import is_sharded, norm_of_shards


def backward(loss: Tensor) -> None:
    """`loss.backward()`. For a plain loss it saves the checks, which cost a small model 2% of a step."""
    if loss.ndim or not loss.is_floating_point() or torch.overrides.has_torch_function_unary(loss):
        loss.backward()
    else:
        torch.autograd.graph._engine_run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Of a sparse gradient, its values."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
                gradient = gradient.values()
            found.append(gradient)
    return found


def total_norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    """As `get_total_norm`, whose sorting by device and type takes a small model longer than the norm."""
    if not gradients:
        return torch.zeros((), device=device)
    if is_sharded(gradients[0]):
        return norm_of_shards(gradients)
    norms = torch._foreach_norm(gradients)
    if norms[0].get_device() != norms[-1].get_device():  # a model that spreads itself over several GPUs
        norms = tuple(norm.to(device) for norm in norms)
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return norm


class LossScale:
    """`GradScaler` reads the device again, hides its skips and has no floor, so we apply its rule here."""

    _GROWTH_STEPS = 2000
    _FIRST, _HIGHEST = 2.0**16, 2.0**24

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.value = self._FIRST if enabled else 1.0
        self.largest_count = 0.0  # of a step on one of several ranks; see `Accumulation`
        self._good_steps = 0

    def back_off(self) -> bool:
        """False at the floor, where a non-finite gradient is no longer the scale's doing."""
        if self.value <= 1:
            return False
        self.value, self._good_steps = self.value / 2, 0
        return True

    def held(self) -> None:
        self._good_steps += self.enabled
        if self._good_steps == self._GROWTH_STEPS:
            self.value, self._good_steps = min(self.value * 2, self._HIGHEST), 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_steps": self._good_steps, "largest_count": self.largest_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._good_steps = state["value"], state["good_steps"]
        self.largest_count = state.get("largest_count", 0.0)
