"""The norm of a script's gradients, and its loss without the scale that `GradScaler` puts on it for fp16."""

from __future__ import annotations

from typing import Any

import torch

from .patching import uncompiled
from .plain import is_sharded, parameters_of
from .probe import Probe
from .values import number

_SCALED = "tui-trainer"  # a key in the metadata of autograd's nodes
_SCALED_DEPTH = 4  # operations between `scaler.scale` and `backward`

is_scaled = False  # once any loss has been


def norm_of(optimizer: Any) -> Any:
    parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
    if not parameters or any(map(is_sharded, parameters)):
        return None
    with torch.no_grad():
        gradients = [one.grad.coalesce().values() if one.grad.is_sparse else one.grad for one in parameters]
        if all(gradient.dtype == torch.float32 for gradient in gradients):
            norms = list(torch._foreach_norm(gradients))
        else:  # the norm of float16 gradients may be too large for float16
            kinds = [torch.promote_types(gradient.dtype, torch.float32) for gradient in gradients]
            norms = [torch.linalg.vector_norm(one, dtype=kind).float() for one, kind in zip(gradients, kinds)]
        norm = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer takes off the loss scale itself
        return number(norm / scale.to(norm.device) if isinstance(scale, torch.Tensor) else norm)


def mark_scaled(probe: Probe, kind: Any) -> None:
    """Leaves the loss as it was on the node that scales it, where `backward` finds it."""
    scale = kind.scale

    @probe.guarded
    def mark(scaler: Any, losses: Any, results: Any) -> None:
        if isinstance(results, (list, tuple)):
            for loss, result in zip(losses, results):
                mark(scaler, loss, result)
        elif isinstance(results, torch.Tensor) and results.grad_fn is not None:
            global is_scaled
            is_scaled = True
            node: Any = results.grad_fn
            node.metadata[_SCALED] = number(losses), lambda value: scale(scaler, value)

    uncompiled_mark = uncompiled(mark)

    def wrapper(scaler: Any, outputs: Any) -> Any:
        results = scale(scaler, outputs)
        if results is not outputs:
            uncompiled_mark(scaler, outputs, results)
        return results

    probe.patches.replace(kind, "scale", wrapper)


def unscaled(loss: Any) -> Any:
    nodes = [loss.grad_fn] if loss.grad_fn is not None else []
    for depth in range(_SCALED_DEPTH):
        for node in nodes:
            if _SCALED in node.metadata:
                original, scale = node.metadata[_SCALED]
                return number(loss.detach() / scale(loss.new_ones(()).float())) if depth else original
        nodes = [below for node in nodes for below, _ in node.next_functions if below is not None]
    return number(loss)


def watch_sharded_scaler(probe: Probe, module: Any) -> None:
    mark_scaled(probe, module.ShardedGradScaler)
