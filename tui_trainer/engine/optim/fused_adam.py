"""Fused Adam without `Optimizer.step`, whose bookkeeping takes a small model longer than the update."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim import optimizer as all_optimizers


def step_directly(optimizer: Optimizer) -> bool:
    """Calls the kernel that `step` would, with the same arguments. False, with nothing done, if in doubt."""
    if type(optimizer) not in (Adam, AdamW) or _is_watched(optimizer):
        return False
    calls = []
    for group in optimizer.param_groups:
        if (tensors := _arguments(optimizer, group)) is None:
            return False
        if tensors[0]:
            calls.append((group, tensors))
    with torch.set_grad_enabled(False):  # `no_grad` takes twice as long
        for group, tensors in calls:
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


def _arguments(optimizer: Optimizer, group: dict[str, Any]) -> tuple[list[Tensor], ...] | None:
    """None unless one call of the kernel serves all its parameters that have a gradient."""
    if not group["fused"] or group["amsgrad"] or isinstance(group["betas"][0], Tensor):
        return None
    parameters, gradients, means, squares, steps, first_kind = [], [], [], [], [], None
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        kind = gradient.dtype, gradient.get_device()
        state, first_kind = optimizer.state.get(parameter), first_kind or kind
        if not state or kind != first_kind or gradient.layout is not torch.strided:
            return None
        parameters.append(parameter)
        gradients.append(gradient)
        means.append(state["exp_avg"])
        squares.append(state["exp_avg_sq"])
        steps.append(state["step"])
    return parameters, gradients, means, squares, [], steps
