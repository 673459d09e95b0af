"""Fused Adam without `Optimizer.step`, whose bookkeeping takes a small model longer than the update."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim import optimizer as all_optimizers


def step_directly(optimizer: Optimizer) -> bool:
    """Calls the kernel that `step` would, with the same arguments. False, with nothing done, if in doubt."""
    if type(optimizer) not in (Adam, AdamW) or _is_watched(optimizer):
        return False
    calls = [_arguments(optimizer, group) for group in optimizer.param_groups]
    if None in calls:
        return False
    with torch.no_grad():
        for group, tensors in zip(optimizer.param_groups, calls, strict=True):
            if tensors and tensors[0]:
                is_decoupled = group.get("decoupled_weight_decay", type(optimizer) is AdamW)
                torch._foreach_add_(tensors[-1], 1)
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


def _arguments(optimizer: Optimizer, group: dict[str, Any]) -> tuple[list[Tensor], ...] | None:
    if not group["fused"] or group["amsgrad"] or isinstance(group["betas"][0], Tensor):
        return None
    parameters, gradients, means, squares, steps = [], [], [], [], []
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        state = optimizer.state.get(parameter)
        parameters.append(parameter)
        first = parameters[0]
        if (
            not state
            or gradient.is_sparse
            or parameter.dtype != first.dtype
            or parameter.device != first.device
        ):
            return None
        gradients.append(gradient)
        means.append(state["exp_avg"])
        squares.append(state["exp_avg_sq"])
        steps.append(state["step"])
    return parameters, gradients, means, squares, [], steps
