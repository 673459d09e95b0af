"""Histograms of the weights and their gradients, for TensorBoard."""

import numpy as np
import torch
from torch import Tensor, nn

from tui_trainer.run.events import Histograms

_BUCKETS = 30


def histograms_of(model: nn.Module, applied: bool) -> Histograms:
    """After a step: the new weights and, if it was applied, the gradients that led to them."""
    event = Histograms(edges={}, counts={})
    for name, weights in model.named_parameters():
        for kind, tensor in (("weights", weights), ("gradients", weights.grad if applied else None)):
            if tensor is not None and tensor.is_floating_point() and (found := _histogram(tensor)):
                event.edges[f"{kind}/{name}"], event.counts[f"{kind}/{name}"] = found
    return event


def _histogram(tensor: Tensor) -> tuple[list[float], list[int]] | None:
    """Of the finite values. On the host, since `torch.histc` has no deterministic GPU kernel."""
    tensor = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    values = tensor.cpu().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    try:
        counts, edges = np.histogram(values, _BUCKETS, (low, high))
    except (ValueError, IndexError):  # a range too narrow or too wide to divide
        return [low, high], [values.size]
    return [float(f"{edge:.7g}") for edge in edges], counts.tolist()
