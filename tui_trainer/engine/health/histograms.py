"""Histograms of the weights and their gradients, for TensorBoard."""

import numpy as np
import torch
from torch import Tensor

from tui_trainer.engine.job import Job
from tui_trainer.run.events import Histograms

_BUCKETS = 30


def log_histograms_if_due(job: Job, applied: bool) -> None:
    """After a step: the new weights and, if it was applied, the gradients that led to them."""
    board = job.settings.log.tensorboard
    every = None if board is None else board.histograms_every_steps
    if every is None or job.progress.step % every or not job.ranks.leads:
        return
    event = Histograms(edges={}, counts={})
    for name, weights in job.model.named_parameters():
        for kind, tensor in (("weights", weights), ("gradients", weights.grad if applied else None)):
            if tensor is not None and tensor.is_floating_point() and (found := _histogram(tensor)):
                event.edges[f"{kind}/{name}"], event.counts[f"{kind}/{name}"] = found
    job.reporter.emit(event)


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
