"""The model's summary, and statistics and histograms of its layers, taken at a step now and then."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from tui_trainer.engine.optim.gradients import gradients_of
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.progress import Progress
from tui_trainer.nested import named_tensors, read_numbers
from tui_trainer.run.events import Histograms, LayerReading, LayerStats
from tui_trainer.run.write.reporter import Reporter

_SECONDS_BETWEEN = 5.0
_LONGEST_BETWEEN = 120.0
_SECONDS_A_LAYER = 0.2  # each is a line's worth in the journal
_TIME_SHARE = 0.002
_MOST_LAYERS = 300
_MOST_ELEMENTS = 1 << 14  # of each tensor: a copy of all weights might not fit on the GPU
_DEAD_ZERO_SHARE = 0.99
_EXPLODING = 1e4
_BUCKETS = 30


@dataclass(eq=False)
class LayerWatch:
    """It only reads, so when it looks has no effect on the run."""

    model: nn.Module
    progress: Progress
    learners: list[Learner]
    reporter: Reporter
    on: bool
    compiled: bool

    def __post_init__(self) -> None:
        self._due = 0.0 if self.on else math.inf  # by `time.monotonic`
        self._hurried, self._read_at = -math.inf, 0
        layers = [
            (name, module)
            for name, module in self.model.named_modules()
            if not any(module.children()) or next(module.parameters(recurse=False), None) is not None
        ]
        self._layers = dict(layers[:: math.ceil(len(layers) / _MOST_LAYERS) or 1])
        self._least_seconds = max(_SECONDS_BETWEEN, _SECONDS_A_LAYER * len(self._layers))

    def watching(self) -> AbstractContextManager[None]:
        """Around one step. A rewind undoes the last reading, and so calls for the next at once."""
        is_undone = self.progress.step < self._read_at and self._due < math.inf
        if not is_undone and time.monotonic() < self._due:
            return contextlib.nullcontext()
        has_rarest_turn = (self.progress.step + 1) % max(learner.every for learner in self.learners) == 0
        return self._reading() if has_rarest_turn else contextlib.nullcontext()

    def hurry(self) -> None:
        """After a skipped step: a run that diverges would be over before its next reading."""
        if self._due < math.inf and (now := time.monotonic()) - self._hurried > self._least_seconds:
            self._due, self._hurried = 0.0, now

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        before = {name: _sample_weights(module) for name, module in self._layers.items()}
        activations: dict[str, Tensor] = {}
        scales, step = {one.scale: one.scale.value for one in self.learners}, self.progress.step + 1
        with contextlib.ExitStack() as hooks:
            for name, module in self._layers.items():
                if not self.compiled and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(_record, activations, name)))
            yield
        if any(scale.value < before for scale, before in scales.items()):
            return  # fp16 is finding its loss scale, which says nothing of the layers
        began = time.thread_time()
        try:
            figures = {
                name: _figures(module, before[name], activations.get(name))
                for name, module in self._layers.items()
            }
            numbers = iter(read_numbers([figure for own in figures.values() for figure in own.values()]))
        except RuntimeError as error:  # tensors from inside vmap, say
            self.reporter.say(f"layer statistics are off, as this model does not allow them: {error}")
            self._due = math.inf
            return
        values = {name: dict(zip(own, numbers, strict=False)) for name, own in figures.items()}
        readings = [
            LayerReading(name, **own, flag=_flag(own, first_step=step == 1)) for name, own in values.items()
        ]
        self.reporter.emit(LayerStats(layers=readings), step)
        self._read_at = step
        self._due = time.monotonic() + max(
            self._least_seconds,
            min(self.progress.seconds / 50, _LONGEST_BETWEEN),  # an old run changes slowly
            2 * (time.thread_time() - began) / _TIME_SHARE,
        )


def _sample(tensor: Tensor) -> Tensor:
    """A stride with no factor in common with any dimension reaches all rows, columns and channels."""
    flat = tensor.detach().reshape(-1)
    stride = math.ceil(len(flat) / _MOST_ELEMENTS)
    while math.gcd(stride, len(flat)) > 1:
        stride += 1
    return flat[::stride].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def _own_weights(module: nn.Module) -> list[Tensor]:
    return [one for one in module.parameters(recurse=False) if one.is_floating_point() and one.numel()]


def _sample_weights(module: nn.Module) -> Tensor | None:
    """Scaled, so that a thinned matrix keeps its share of a norm beside a whole bias."""
    samples = [(_sample(weights), weights.numel()) for weights in _own_weights(module)]
    return torch.cat([part * math.sqrt(size / len(part)) for part, size in samples]) if samples else None


def _record(activations: dict[str, Tensor], name: str, module: nn.Module, inputs: Any, output: Any) -> None:
    first = next((tensor for _, tensor in named_tensors(output)), torch.empty(0))
    if first.is_floating_point() and first.layout is torch.strided and first.numel() > 1:
        with contextlib.suppress(RuntimeError):
            activations[name] = _sample(first)


def _figures(module: nn.Module, before: Tensor | None, activation: Tensor | None) -> dict[str, Tensor]:
    figures: dict[str, Tensor] = {}
    own, after = _own_weights(module), _sample_weights(module)
    if before is not None and after is not None:
        figures["weight_norm"] = get_total_norm(own)
        if gradients := gradients_of(own):
            figures["grad_norm"] = get_total_norm(gradients)
            size = torch.maximum(before.norm(), after.norm()).clamp(min=1e-12)
            figures["update_ratio"] = (after - before).norm() / size
    if activation is not None:
        figures["activation_std"], figures["activation_mean"] = torch.std_mean(activation)
        figures["zero_share"] = (activation == 0).float().mean()
    return figures


def _flag(values: dict[str, float], *, first_step: bool) -> Literal["dead", "exploding"] | None:
    sizes = [values.get(key, 0.0) for key in ("grad_norm", "activation_std", "activation_mean")]
    if not all(abs(size) < _EXPLODING for size in sizes) or not math.isfinite(values.get("weight_norm", 0.0)):
        return "exploding"
    if "grad_norm" in values:  # a layer that starts at zero holds back the first gradient of all before it
        return "dead" if values["grad_norm"] == 0 and not first_step else None
    return "dead" if values.get("zero_share", 0.0) >= _DEAD_ZERO_SHARE else None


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
