"""Losses that wrap other losses."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.builtin import arguments
from tui_trainer.builtin.arguments import ByStep, as_list, built_loss, by_step, finite_number
from tui_trainer.losses import RESERVED_KEYS, Loss, LossCall, adapt_loss, is_torch_loss, named_scalars

_UNNAMED = ""  # stands for the one loss that names all the terms itself


class WeightedLoss(nn.Module):
    """Logs each term unweighted as NAME, and its weight as weight/NAME. A weight that is not given is 1.

    `terms` maps names to losses, or is one loss that returns named terms. The first loss decides the batch's
    count and what the metrics see.
    """

    def __init__(self, terms: Mapping[str, Loss] | Loss, weights: Mapping[str, ByStep] | None = None) -> None:
        super().__init__()
        losses = _losses_by_name(terms)
        self._calls = {name: LossCall(loss, padded=True) for name, loss in losses.items()}
        for name, loss in losses.items():
            if isinstance(loss, nn.Module):
                self.add_module(f"term_{name}", loss)  # a bare name may be one of a module's own attributes
        if not isinstance(weights, Mapping | None):
            raise ValueError(f"weights must map the terms' names to numbers, not {weights!r}")
        self._weights = {name: by_step(f"weights.{name}", weight) for name, weight in (weights or {}).items()}
        self._live_weights: dict[str, float] = {}
        # The user's losses may name terms of their own, which only a training step reveals.
        self._names = list(losses) if all(map(is_torch_loss, losses.values())) else None
        _require_terms(self._weights, self._names)

    def forward(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        results = {name: call(output, target, batch, context) for name, call in self._calls.items()}
        logged: dict[str, Any] = {}
        weighted: list[str] = []

        def log(scalars: dict[str, Any]) -> None:
            if twice := logged.keys() & scalars:
                raise ValueError(f"two of the loss's terms are named {min(twice)!r}")
            logged.update(scalars)

        def weighted_sum(terms: dict[str, Any]) -> Any:
            parts = []
            for name, term in terms.items():
                weight = self._weight_at(name, context.step)
                weighted.append(name)
                log({name: term, f"weight/{name}": weight})
                parts.append(term if weight == 1 else term * weight)
            return reduce(operator.add, parts)

        terms = {}
        for name, result in results.items():
            if "loss" not in result:
                terms[name] = weighted_sum(named_scalars(result))
            elif name == _UNNAMED:
                raise ValueError("a single loss as `terms` must return a dict of named terms, without `loss`")
            else:
                terms[name] = result["loss"]
                log(named_scalars(result))
        total = terms[_UNNAMED] if _UNNAMED in terms else weighted_sum(terms)
        if self._names is None and context.training:
            _require_terms(self._weights, weighted)
            self._names = weighted
        first = next(iter(results.values()))
        return {key: first[key] for key in RESERVED_KEYS & first.keys()} | logged | {"loss": total}

    def set_weight(self, name: str, value: ByStep) -> None:
        """Replaces a weight from the next call on. A number set here is part of the state dict."""
        _require_terms([name], self._names)
        if callable(value):
            self._weights[name] = by_step(f"weights.{name}", value)
            self._live_weights.pop(name, None)
        else:
            self._live_weights[name] = finite_number(f"weights.{name}", value)

    def get_extra_state(self) -> dict[str, float]:
        return dict(self._live_weights)

    def set_extra_state(self, state: Mapping[str, float]) -> None:
        self._live_weights = dict(state)

    def _weight_at(self, name: str, step: int) -> float:
        is_scheduled = name in self._weights and name not in self._live_weights
        return self._weights[name](step) if is_scheduled else self._live_weights.get(name, 1.0)


def _require_terms(weighted: Iterable[str], names: list[str] | None) -> None:
    for name in weighted:
        if names is not None and name not in names:
            raise ValueError(f"weights.{name} belongs to no term. The terms are: {', '.join(names)}")


def _losses_by_name(terms: Any) -> dict[str, Loss]:
    if isinstance(terms, nn.ModuleDict):
        terms = dict(terms.items())
    if callable(terms) and not is_torch_loss(terms):
        return {_UNNAMED: built_loss("terms", terms)}
    if not isinstance(terms, Mapping) or not terms:
        raise ValueError(f"terms must map names to losses, as in {{fit: {{_target_: MSELoss}}}}: {terms!r}")
    for name in terms:
        if not isinstance(name, str) or not name or "." in name or name in RESERVED_KEYS:
            taken = ", ".join(sorted(RESERVED_KEYS))
            raise ValueError(f"a term cannot be named {name!r}: use text without a dot, and none of {taken}")
    return {name: built_loss(f"terms.{name}", loss) for name, loss in terms.items()}


class AuxiliaryLoss(nn.Module):
    """Adds the other heads' losses to the first one's, in training only. Metrics see the first head.

    `weight` scales the other heads: one number for all of them, or one for each.
    """

    def __init__(self, loss: Loss, weight: float | Sequence[float] = 1.0) -> None:
        super().__init__()
        self.loss = built_loss("loss", loss)
        self._call = adapt_loss(self.loss, padded=True)
        self._weights = [finite_number("weight", each, minimum=0) for each in as_list(weight)]
        self._is_one_weight = not isinstance(weight, list | tuple)

    def forward(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        first, *others = as_list([*output.values()] if isinstance(output, Mapping) else output) or [None]
        if first is None:
            raise ValueError("the model returned no first head")
        result = {"output": first} | self._call(first, target, batch, context)
        if not context.training or not others:
            return result
        weights = self._weights * len(others) if self._is_one_weight else self._weights
        if len(weights) != len(others):
            raise ValueError(
                f"weight has {len(weights)} number(s), but there are {len(others)} head(s) after the first"
            )
        result["head_0"] = result["loss"]
        for index, (head, weight) in enumerate(zip(others, weights, strict=True), 1):
            if head is not None:  # a head that is switched off, as in torchvision's Inception
                loss = result[f"head_{index}"] = self._call(head, target, batch, context)["loss"]
                result["loss"] = result["loss"] + weight * loss
        return result


class SequenceLoss(nn.Module):
    """The sum of `loss` over the output's slices along `time_dim`.

    The target has a time axis too, or is the same for each slice; then metrics see the last slice. The shapes
    tell which, unless `same_target` does.
    """

    def __init__(self, loss: Loss, time_dim: int = 1, same_target: bool | None = None) -> None:
        super().__init__()
        self.loss = built_loss("loss", loss)
        self.time_dim = arguments.whole_number("time_dim", time_dim, minimum=None)
        self.same_target = None if same_target is None else arguments.flag("same_target", same_target)
        self._call = adapt_loss(self.loss, padded=True)  # late slices may hold nothing but padding
        self._needs_classes = any(isinstance(one, nn.CrossEntropyLoss | nn.NLLLoss) for one in self.modules())

    def forward(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        if not isinstance(output, Tensor):
            raise ValueError(f"SequenceLoss needs one tensor from the model, but got {type(output).__name__}")
        if not -output.ndim <= self.time_dim < output.ndim or not output.shape[self.time_dim]:
            raise ValueError(f"an output of shape {list(output.shape)} has no slices along {self.time_dim}")
        dim = self.time_dim % output.ndim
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
            return summed | {"output": last.get("output", slices[-1]), "target": last.get("target", target)}
        for key in last.keys() & {"output", "target"}:
            summed[key] = torch.stack([result[key] for result in results], min(dim, last[key].ndim))
        return summed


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


def _sum_over_time(results: list[dict[str, Any]], key: str) -> Any:
    if not isinstance(results[-1][key], Tensor):  # a plain number is a setting, such as a weight
        return results[-1][key]
    return torch.stack([result[key] for result in results if key in result]).sum()
