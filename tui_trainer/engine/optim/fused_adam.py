"""Fused Adam without `Optimizer.step`, whose bookkeeping takes a small model longer than the update."""

import functools
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim import optimizer as all_optimizers

_GRADIENT, _KIND = attrgetter("grad"), attrgetter("dtype", "device", "layout")
_STATE = itemgetter("exp_avg", "exp_avg_sq", "step")


def step_directly(optimizer: Optimizer) -> bool:
    """Calls the kernel that `step` would, with the same arguments. False, with nothing done, if in doubt."""
    if type(optimizer) not in (Adam, AdamW) or _is_watched(optimizer):
        return False
    calls = [
        (group, _arguments(optimizer, group, parameters))
        for group in optimizer.param_groups
        if (parameters := [parameter for parameter in group["params"] if parameter.grad is not None])
    ]
    if not all(map(itemgetter(1), calls)):
        return False
    with torch.set_grad_enabled(False):  # `no_grad` takes twice as long
        for group, tensors in calls:
            assert tensors is not None
            is_decoupled = group.get("decoupled_weight_decay", type(optimizer) is AdamW)
            steps = tensors[-1]
            torch._foreach_add_(steps, [_one(steps[0].device)] * len(steps))
            (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(
                *tensors,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
    return True


@functools.cache
def _one(device: torch.device) -> Tensor:
    """A plain number would be wrapped anew for each tensor that it is added to."""
    return torch.ones((), dtype=torch.float32, device=device)


def _is_watched(optimizer: Optimizer) -> bool:
    """A scheduler also wraps `step`, but only to note that it was called."""
    own_step = vars(optimizer).get("step")
    wrapped_in = getattr(getattr(own_step, "__code__", None), "co_filename", None)
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or all_optimizers._global_optimizer_pre_hooks
        or all_optimizers._global_optimizer_post_hooks
        or (own_step is not None and wrapped_in != torch.optim.lr_scheduler.__file__)
    )


def _arguments(
    optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]
) -> tuple[list[Tensor], ...] | None:
    if not group["fused"] or group["amsgrad"] or isinstance(group["betas"][0], Tensor):
        return None
    gradients = list(map(_GRADIENT, parameters))
    states: list[Any] = list(map(optimizer.state.get, parameters))
    if not all(states) or len(set(map(_KIND, gradients))) != 1 or gradients[0].is_sparse:
        return None
    means, squares, steps = map(list, zip(*map(_STATE, states), strict=True))
    return parameters, gradients, means, squares, [], steps
