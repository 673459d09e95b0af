"""A weighted sum of named terms."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import reduce
from typing import Any

from torch import nn

from tui_trainer.builtin.arguments import finite_number
from tui_trainer.builtin.losses.wrapping import built_loss, named_scalars
from tui_trainer.losses import RESERVED_KEYS, Loss, LossCall, is_torch_loss

Weight = float | Callable[[int], float]
_UNNAMED = ""  # stands for the one loss that names all the terms itself


class WeightedLoss(nn.Module):
    """Logs each term unweighted as NAME, and its weight as weight/NAME. A weight that is not given is 1.

    `terms` maps names to losses, or is one loss that returns named terms. The first loss decides the batch's
    count and what the metrics see.
    """

    def __init__(self, terms: Mapping[str, Loss] | Loss, weights: Mapping[str, Weight] | None = None) -> None:
        super().__init__()
        losses = _losses_by_name(terms)
        self._calls = {name: LossCall(loss, padded=True) for name, loss in losses.items()}
        for name, loss in losses.items():
            if isinstance(loss, nn.Module):
                self.add_module(f"term_{name}", loss)  # a bare name may be one of a module's own attributes
        if not isinstance(weights, Mapping | None):
            raise ValueError(f"weights must map the terms' names to numbers, not {weights!r}")
        self._weights = {name: _weight(name, weight) for name, weight in (weights or {}).items()}
        self._live_weights: dict[str, float] = {}
        # The user's losses may name terms of their own, which only a training step reveals.
        self._names: Collection[str] | None = None
        if all(map(is_torch_loss, losses.values())):
            self._learn_names(list(losses))

    def forward(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        results = {name: call(output, target, batch, context) for name, call in self._calls.items()}
        sheet = _Sheet(lambda name: self._weight_at(name, context.step))
        terms = {name: sheet.term(name, result) for name, result in results.items()}
        total = terms[_UNNAMED] if _UNNAMED in terms else sheet.weighted_sum(terms)
        if self._names is None and context.training:
            self._learn_names(sheet.weighted)
        first = next(iter(results.values()))
        return {key: first[key] for key in RESERVED_KEYS & first.keys()} | sheet.logged | {"loss": total}

    def set_weight(self, name: str, value: Weight) -> None:
        """Replaces a weight from the next call on. A number set here is part of the state dict."""
        if self._names is not None:
            _require_terms([name], self._names)
        weight = _weight(name, value)
        if callable(weight):
            self._weights[name] = weight
            self._live_weights.pop(name, None)
        else:
            self._live_weights[name] = weight

    def get_extra_state(self) -> dict[str, float]:
        return dict(self._live_weights)

    def set_extra_state(self, state: Mapping[str, float]) -> None:
        self._live_weights = dict(state)

    def _weight_at(self, name: str, step: int) -> float:
        weight = self._live_weights.get(name, self._weights.get(name, 1.0))
        return finite_number(f"weights.{name} at step {step}", weight(step)) if callable(weight) else weight

    def _learn_names(self, names: list[str]) -> None:
        _require_terms(self._weights, names)
        self._names = names


class _Sheet:
    """Adds up one batch's terms, and notes what is to be logged."""

    def __init__(self, weight_of: Callable[[str], float]) -> None:
        self._weight_of = weight_of
        self.logged: dict[str, Any] = {}
        self.weighted: list[str] = []

    def term(self, name: str, result: dict[str, Any]) -> Any:
        if "loss" not in result:
            return self.weighted_sum(named_scalars(result))
        if name == _UNNAMED:
            raise ValueError("a single loss as `terms` must return a dict of named terms, without `loss`")
        for key, value in named_scalars(result).items():
            self._log(key, value)
        return result["loss"]

    def weighted_sum(self, terms: dict[str, Any]) -> Any:
        parts = []
        for name, term in terms.items():
            weight = self._weight_of(name)
            self.weighted.append(name)
            self._log(name, term)
            self._log(f"weight/{name}", weight)
            parts.append(term if weight == 1 else term * weight)
        return reduce(operator.add, parts)

    def _log(self, name: str, value: Any) -> None:
        if name in self.logged:
            raise ValueError(f"two of the loss's terms are named {name!r}")
        self.logged[name] = value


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


def _weight(name: str, weight: Weight) -> Weight:
    if callable(weight) and not isinstance(weight, type):
        return weight
    return finite_number(f"weights.{name}", weight)


def _require_terms(weighted: Iterable[str], names: Collection[str]) -> None:
    for name in weighted:
        if name not in names:
            raise ValueError(f"weights.{name} belongs to no term. The terms are: {', '.join(names)}")
