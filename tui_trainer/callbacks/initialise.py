"""Initial weights by rule."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from tui_trainer import Callback, Run
from tui_trainer.builtin.arguments import as_list
from tui_trainer.callbacks.arguments import criteria, parameter_names, refusal

_CRITERIA = ("match", "types", "ndim")
_FUNCTIONS = {name: vars(nn.init)[name] for name in dir(nn.init) if name.endswith("_") and name[0] != "_"}


class Initialise(Callback):
    """A parameter gets the first rule that fits it, in a fresh run only.

    A rule has `match`, `types` or `ndim` as a parameter group does, a function as `init`, and its arguments.
    """

    def __init__(self, rules: Sequence[Mapping[str, Any]]) -> None:
        if not as_list(rules):
            raise ValueError("rules is empty")
        self._rules = [_Rule(f"rules.{index}", rule) for index, rule in enumerate(as_list(rules))]

    def setup(self, run: Run) -> None:
        if not run.fresh:
            return
        rules = {name: rule for rule in reversed(self._rules) for name in run.parameters(*rule.criteria)}
        for name, parameter in run.parameters().items():
            if (rule := rules.get(name)) is None:
                continue
            try:
                with torch.no_grad():
                    rule.function(parameter)
            except (ValueError, TypeError, RuntimeError) as error:
                hint = ". `ndim` or `match` can leave it out" if parameter.ndim < 2 else ""
                reason = f"{rule.key} fails on {name}, of shape {list(parameter.shape)}: {error}"
                raise refusal(run, reason + hint) from None
        if unused := [rule for rule in self._rules if rule not in rules.values()]:
            raise refusal(run, f"no parameter is left for {unused[0].key}. There is {parameter_names(run)}")


class _Rule:
    def __init__(self, key: str, rule: Any) -> None:
        if not isinstance(rule, Mapping) or "init" not in rule:
            raise ValueError(
                f"{key} must be a mapping such as {{match: '*.bias', init: zeros_}}, not {rule!r}"
            )
        self.key = key
        self.criteria = criteria(*(rule.get(name) for name in _CRITERIA))
        function = _function(key, rule["init"])
        arguments = {name: value for name, value in rule.items() if name not in (*_CRITERIA, "init")}
        try:
            inspect.signature(function).bind(None, **arguments)
        except TypeError as error:
            raise ValueError(f"{key}: {rule['init']}: {error}") from None
        self.function = partial(function, **arguments)


def _function(key: str, init: Any) -> Any:
    found = _FUNCTIONS.get(init.removesuffix("_") + "_") if isinstance(init, str) else init
    if not callable(found):
        raise ValueError(
            f"{key}: init must be one of {', '.join(_FUNCTIONS)}, or your own as "
            f"{{_target_: file.py:name, _partial_: true}}, not {init!r}"
        )
    return found
