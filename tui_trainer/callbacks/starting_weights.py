"""The weights that a fresh run begins with: by rule, or from a file."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer import Callback, Refusal, Run
from tui_trainer.builtin.arguments import as_list, flag, require
from tui_trainer.callbacks.arguments import criteria, parameter_names, refusal, some_of
from tui_trainer.callbacks.sharding import cut_like, whole

_FUNCTIONS = {name: vars(nn.init)[name] for name in dir(nn.init) if name.endswith("_") and name[0] != "_"}


class Initialise(Callback):
    """A parameter gets the first rule that fits it, in a fresh run only.

    A rule has `match`, `types` or `ndim` as a parameter group does, a function as `init`, and its arguments.
    """

    def __init__(self, rules: Sequence[Mapping[str, Any]]) -> None:
        if not as_list(rules):
            raise ValueError("rules is empty")
        self._rules = [_Rule(f"rules.{index}", rule) for index, rule in enumerate(as_list(rules))]

    @torch.no_grad()
    def setup(self, run: Run) -> None:
        if not run.fresh:
            return
        rules = {name: rule for rule in reversed(self._rules) for name in run.parameters(*rule.criteria)}
        for name, parameter in run.parameters().items():
            try:
                if name in rules:
                    rules[name].function(values := whole(parameter))
                    if values is not parameter:
                        parameter.copy_(cut_like(values, parameter))
            except (ValueError, TypeError, RuntimeError) as error:
                hint = ". `ndim` or `match` can leave it out" if parameter.ndim < 2 else ""
                reason = f"{rules[name].key} fails on {name}, of shape {list(parameter.shape)}: {error}"
                raise refusal(run, reason + hint) from None
        if unused := [rule for rule in self._rules if rule not in rules.values()]:
            raise refusal(run, f"no parameter is left for {unused[0].key}. There is {parameter_names(run)}")


class _Rule:
    def __init__(self, key: str, rule: Any) -> None:
        is_rule = isinstance(rule, Mapping) and "init" in rule
        arguments = dict(require(key, rule, is_rule, "a mapping such as {match: '*.bias', init: zeros_}"))
        self.key = key
        self.criteria = criteria(*(arguments.pop(name, None) for name in ("match", "types", "ndim")))
        init = arguments.pop("init")
        function: Any = _FUNCTIONS.get(init.removesuffix("_") + "_") if isinstance(init, str) else init
        wanted = f"one of {', '.join(_FUNCTIONS)}, or your own as {{_target_: file.py:name, _partial_: true}}"
        require(f"{key}: init", init, callable(function), wanted)
        try:
            inspect.signature(function).bind(None, **arguments)
        except TypeError as error:
            raise ValueError(f"{key}: {init}: {error}") from None
        self.function = partial(function, **arguments)


class WarmStart(Callback):
    """Loads a run, a checkpoint, a state dict or a safetensors file, in a fresh run only.

    Unless `strict`, what fits by name and shape is loaded, and the rest is reported. The file's names lose
    `strip_prefix` and then gain `add_prefix`.
    """

    def __init__(
        self,
        path: str | Path,
        strict: bool = True,
        weights: str | int | None = None,
        strip_prefix: str = "",
        add_prefix: str = "",
    ) -> None:
        self._path, self._strict = Path(path), flag("strict", strict)
        self._which = None if weights is None else str(weights)
        self._strip_prefix, self._add_prefix = str(strip_prefix), str(add_prefix)

    def setup(self, run: Run) -> None:
        if not run.fresh:
            return
        try:
            weights, source = run.read_weights(self._path, self._which)
        except Refusal as error:
            raise refusal(run, str(error)) from None
        names = (self._add_prefix + str(name).removeprefix(self._strip_prefix) for name in weights)
        fit = WeightsMatch(dict(zip(names, weights.values(), strict=True)), run.model)
        if not fit.loadable or (self._strict and fit.flaws()):
            hint = "`strict: false` loads the rest" if fit.loadable else "strip_prefix or add_prefix may help"
            raise refusal(run, f"{self._path} does not fit the model: {'; '.join(fit.flaws())}. {hint}")
        own = run.model.state_dict()
        loadable = {name: cut_like(value, own[name]) for name, value in fit.loadable.items()}
        run.model.load_state_dict(loadable, strict=False)
        run.log_text(f"warm start from {source}: {len(fit.loadable)} loaded: {some_of(fit.loadable)}")
        for flaw in fit.flaws(whole=True):
            run.warn(f"warm start: {flaw}")


class WeightsMatch:
    """How saved weights fit a model, by the model's keys."""

    def __init__(self, weights: Mapping[str, Any], model: nn.Module) -> None:
        own = model.state_dict(keep_vars=True)
        self.loadable: dict[str, Any] = {}
        mismatched, unknown = [], []
        for saved_name, value in weights.items():
            unwrapped = str(saved_name).replace("_orig_mod.", "").removeprefix("module.")  # compile's, DDP's
            name = saved_name if saved_name in own else unwrapped
            if name not in own:
                unknown.append(str(saved_name))
            elif (shapes := _unequal_shapes(value, own[name])) is not None:
                mismatched.append(f"{name} ({shapes})")
                del own[name]
            else:
                self.loadable[name] = value
        # A file may hold tied weights under one of their names only.
        loaded = {id(own[name]) for name in self.loadable if isinstance(own[name], Tensor)}
        missing = [name for name in own if name not in self.loadable and id(own[name]) not in loaded]
        self._flaws = {"mismatched": mismatched, "missing": missing, "unknown": unknown}

    def flaws(self, *, whole: bool = False) -> list[str]:
        """Long lists are cut short, unless `whole`."""
        listed = ", ".join if whole else some_of
        return [f"{len(names)} {kind}: {listed(names)}" for kind, names in self._flaws.items() if names]


def _unequal_shapes(saved: Any, own: Any) -> str | None:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return None
    shape = list(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
    return None if shape == list(own.shape) else f"{shape} in the file, {list(own.shape)} in the model"
