"""How a loss and a model are called: one rule each, for the engine and for losses that wrap others."""

import copy
import inspect
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tui_trainer.nested import is_graph

Loss = Callable[..., Any]
AdaptedLoss = Callable[[Any, Any, Any, Any], dict[str, Any]]

# The keys of a loss's dict that are not named scalars.
RESERVED_KEYS = frozenset({"loss", "output", "target", "count"})
# Where a batch that is a dict may keep its target.
TARGET_KEYS = ("labels", "label", "target", "targets", "y")
_EXTRA_ARGUMENTS = ("batch", "context")
NO_LABEL = -100  # cross-entropy's default `ignore_index`
_ROUNDED_PROBABILITIES = (
    "BCELoss gets probabilities in half precision, where a confident one rounds to 1 and loses its gradient; "
    "leave out the sigmoid, and use BCEWithLogitsLoss"
)
_FEW_LABELS = 256


def adapt_loss(loss: Loss, *, padded: bool = False) -> AdaptedLoss:
    """`loss` as a function of (output, target, batch, context) that returns a dict with a scalar `loss`.

    A dict without `loss` gets the sum of its terms. `padded` is as for `LossCall`.
    """
    return LossCall(loss, padded=padded).with_total


def is_torch_loss(loss: Loss) -> bool:
    """Whether it runs torch's own code, so that we know what its options mean and what it returns."""
    function = loss.func if isinstance(loss, partial) else loss
    module = getattr(getattr(function, "forward", function), "__module__", None)
    return module in ("torch.nn.modules.loss", "torch.nn.functional")


def takes_extras(loss: Loss) -> bool:
    """Whether it names the `batch` or the `context`."""
    return not set(_EXTRA_ARGUMENTS).isdisjoint(_parameter_names(loss))


class LossCall:
    """Calls a loss, made to average, with the arguments that it names. Its result comes back as a dict.

    A cross-entropy also reports as `count` what it divided by, where that may not be the number of samples.
    Counting takes time, so plain labels that are seen to have no padding get no count, unless `padded`.
    """

    def __init__(self, loss: Loss, *, padded: bool = False) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise ValueError(f"a loss must be a function or an instance that can be called, not {loss!r}")
        self._loss = _averaging(loss)
        self._padded, self._is_torchs = padded, is_torch_loss(loss)
        self._cross_entropy_options = _cross_entropy_options(self._loss)
        function = getattr(loss, "func", loss)
        self._is_bce = self._is_torchs and (
            isinstance(loss, nn.BCELoss) or function is functional.binary_cross_entropy
        )
        names = _parameter_names(self._loss)
        self._extras = [name for name in _EXTRA_ARGUMENTS if name in names]
        self._takes_target = len(names) < 2 or names[1] not in _EXTRA_ARGUMENTS

    def __call__(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        if self._is_torchs and is_graph(target):
            result = self(output, target.y, batch, context)
            return {"target": target.y, "count": len(target.y)} | result
        if self._extras:
            offered = {"batch": batch, "context": context}
            leading = (output, target) if self._takes_target else (output,)
            result = self._loss(*leading, **{name: offered[name] for name in self._extras})
        elif self._is_bce and torch.is_autocast_enabled(output.device.type):
            if output.element_size() < 4:
                warnings.warn(_ROUNDED_PROBABILITIES, stacklevel=1)
            with torch.autocast(output.device.type, enabled=False):  # a GPU's autocast refuses it
                result = self._loss(output.float(), target.float())
        elif self._cross_entropy_options is not None and output.ndim > 2 and _must_be_flat(output):
            result = self._loss(
                _flat(output), _flat(target) if target.is_floating_point() else target.flatten()
            )
        else:
            result = self._loss(output, target)
        if self._cross_entropy_options is not None:
            return self._counted(result, output, target, self._cross_entropy_options)
        if isinstance(result, Tensor) or not isinstance(result, Mapping):
            return {"loss": _scalar("loss", result)}
        return _checked_terms(result)

    def with_total(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        result = self(output, target, batch, context)
        if "loss" not in result:
            result["loss"] = _scalar("loss", reduce(operator.add, named_scalars(result).values()))
        return result

    def _counted(self, loss: Tensor, output: Tensor, target: Tensor, options: Any) -> dict[str, Any]:
        weight, ignore_index = options.weight, options.ignore_index
        if weight is None and ignore_index < 0 and not self._padded and _has_a_label_for_each_sample(target):
            return {"loss": loss}
        if target.is_floating_point():  # probabilities: torch divides by their number, whatever the weights
            return {"loss": loss} if output.ndim <= 2 else {"loss": loss, "count": output[:, 0].numel()}
        labels = target.long()
        counted = labels != ignore_index
        if weight is None:
            count = counted.count_nonzero()
        else:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
            count = (weight.take(labels * counted) * counted).sum()
        # With nothing to count torch gives 0/0, which would pass for a diverging run.
        return {"loss": loss.masked_fill(count == 0, 0), "count": count}


class ModelCall:
    """Gives a model its part of a batch. `model_input` is the config's."""

    def __init__(self, module: nn.Module, model_input: str = "auto") -> None:
        self._how = model_input
        parameters = inspect.signature(module.forward).parameters.values()
        self._names = {each.name for each in parameters}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._required = sum(
            each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters
        )

    def __call__(self, model: Any, batch: Any, hidden: Collection[Any] = ()) -> Any:
        """The items of a dict that are `hidden` never become keywords."""
        how = self._how
        if isinstance(batch, list | tuple):
            return model(batch if how == "batch" else batch[0])
        if isinstance(batch, Mapping):
            inputs = {key: item for key, item in batch.items() if key not in hidden}
            if how == "kwargs" or (how == "auto" and (self._takes_any or inputs.keys() <= self._names)):
                return model(**inputs)
            return model(next(iter(batch.values())) if how == "first" else batch)
        if is_graph(batch) and (how == "kwargs" or (how == "auto" and self._required > 1)):
            return model(**{name: batch[name] for name in self._names if name in batch})
        return model(batch)


def named_scalars(result: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key not in RESERVED_KEYS}


def are_few(labels: Tensor) -> bool:
    """Whether Python looks through them sooner than torch has begun."""
    return labels.ndim == 1 and labels.is_cpu and labels.numel() <= _FEW_LABELS


def _has_a_label_for_each_sample(target: Tensor) -> bool:
    """Looking at a tensor on a GPU would stall the step, and break a compiled graph, so there it says no."""
    if torch.compiler.is_compiling() or target.ndim != 1 or not target.is_cpu or not target.numel():
        return False
    return bool((min(target.tolist()) if are_few(target) else target.min().item()) >= 0)


def _must_be_flat(scores: Tensor) -> bool:
    """A GPU has no deterministic kernel for a class at each position."""
    return not scores.is_cpu and torch.are_deterministic_algorithms_enabled()


def _flat(scores: Tensor) -> Tensor:
    return scores.movedim(1, -1).flatten(0, -2)


def _checked_terms(result: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(result)
    for key, value in result.items():
        if key == "loss" or (key not in RESERVED_KEYS and not isinstance(value, int | float)):
            checked[key] = _scalar(key, value)
    if "loss" not in checked and checked.keys() <= RESERVED_KEYS:
        raise ValueError("the loss returned a dict with neither `loss` nor any named term")
    return checked


def _scalar(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"`{name}` must be a scalar tensor, but the loss returned {type(value).__name__}")
    if value.ndim == 0:
        return value
    if value.numel() != 1:
        raise ValueError(f"`{name}` must be the batch's mean, but has the shape {list(value.shape)}")
    return value.reshape(())


def _averaging(loss: Loss) -> Loss:
    """The loss itself if it averages, else a copy that does."""
    if isinstance(loss, partial):
        if loss.keywords.get("reduction") in ("sum", "none"):
            return partial(loss, reduction="batchmean" if loss.func is functional.kl_div else "mean")
        return loss
    reduction = getattr(loss, "reduction", None)
    if reduction in ("sum", "none") and is_torch_loss(loss):
        # A shallow copy shares the original's table of buffers, so it follows it to the device.
        loss = copy.copy(loss)
        vars(loss)["reduction"] = "batchmean" if isinstance(loss, nn.KLDivLoss) else "mean"
    elif reduction == "sum":
        raise ValueError(
            f"{type(loss).__name__} has reduction 'sum', but a loss must return the batch's mean"
        )
    return loss


def _cross_entropy_options(loss: Loss) -> Any:
    """What has its `weight` and `ignore_index`. Of a module not a copy: moving it replaces the weight."""
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and is_torch_loss(loss):
        return loss
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})
    if function in (functional.cross_entropy, functional.nll_loss):
        return SimpleNamespace(**{"weight": None, "ignore_index": NO_LABEL} | keywords)
    return None


def _parameter_names(loss: Loss) -> list[str]:
    try:
        return list(inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).parameters)
    except ValueError:  # functions written in C may have no signature
        return []
