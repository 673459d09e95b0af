"""Exponential moving averages of the weights."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tui_trainer import Callback, Run
from tui_trainer.builtin.arguments import as_list, finite_number, flag
from tui_trainer.callbacks.arguments import Texts, criteria, parameter_names, refusal
from tui_trainer.nested import tables_of

_STATISTICS = ("running_mean", "running_var")


class EMA(Callback):
    """After each applied step, average = decay x average + (1 - decay) x weights.

    With `warmup`, update n uses a decay of at most (1 + n) / (10 + n), which forgets the initial weights
    sooner. With `final`, the first average replaces the weights when the run ends. With `match`, such as
    `g.*`, only what has such a name is averaged, and the rest follows the live model.
    """

    def __init__(
        self,
        decay: float | Sequence[float] = 0.999,
        warmup: bool = False,
        final: bool = False,
        match: Texts = None,
    ) -> None:
        self._decays = [finite_number("decay", each) for each in as_list(decay)]
        if not self._decays or not all(0 < each < 1 for each in self._decays):
            raise ValueError(f"decay must lie between 0 and 1, such as 0.999, not {decay!r}")
        if len(set(self._decays)) < len(self._decays):
            raise ValueError(f"decay has the same number twice: {decay!r}")
        self._warmup, self._final = flag("warmup", warmup), flag("final", final)
        self._match, self._updates = criteria(match)[0], 0

    def setup(self, run: Run) -> None:
        if self._match and not run.parameters(self._match):
            raise refusal(run, f"match fits no parameter; the model has {parameter_names(run)}")
        self._live, name = run.model, run.callback_name
        self._names = [name] if len(self._decays) == 1 else [f"{name}_{decay}" for decay in self._decays]

    @cached_property
    def _averages(self) -> dict[str, "_Average"]:
        """Made at their first use, since a later callback's `setup` may still change the weights."""
        return {name: _Average(self._live, self._match) for name in self._names}

    def start(self, run: Run) -> None:
        self.models()

    def step_end(self, run: Run, applied: bool) -> None:
        if applied:
            self._updates += 1
            limit = (1 + self._updates) / (10 + self._updates) if self._warmup else 1.0
            for average, decay in zip(self._averages.values(), self._decays, strict=True):
                average.update(min(decay, limit))

    def models(self) -> dict[str, nn.Module]:
        return {name: average.as_model() for name, average in self._averages.items()}

    def finish(self, run: Run) -> None:
        if self._final:
            name = self._names[0]
            run.model.load_state_dict(self._averages[name].as_model().state_dict())
            run.log_text(f"the final weights are the average {name}")

    def state_dict(self) -> dict[str, Any]:
        averages = {name: average.values() for name, average in self._averages.items()}
        return {"updates": self._updates, "averages": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates = state["updates"]
        for name, average in self._averages.items():
            for key, value in average.values().items():
                value.copy_(state["averages"][name][key])


class _Average:
    """Parameters and normalisation statistics are averaged. Other buffers follow the live model's."""

    def __init__(self, live: nn.Module, match: Sequence[str]) -> None:
        self._live, self._match = live, match
        self._sources: list[Any] = []
        self._copy_model({})

    def values(self) -> dict[str, Tensor]:
        """Pruning or parametrizing in mid-run renames a weight, which then keeps its average."""
        found: list[Any] = [table.get(key) for table, key in self._places]
        if any(tensor is None for tensor in found):
            self._copy_model(dict(zip(self._sources, self._values.values(), strict=True)))
        else:
            self._sources = found  # a layer may assign new statistics at each step
        return self._values

    @torch.no_grad()
    def update(self, decay: float) -> None:
        targets, sources = list(self.values().values()), self._sources
        if self._widens:
            sources = [source.to(target.dtype) for source, target in zip(sources, targets, strict=True)]
        torch._foreach_lerp_(targets, sources, 1 - decay)

    @torch.no_grad()
    def as_model(self) -> nn.Module:
        values = _averaged(self._live) | self.values()
        for name, own in _averaged(self._model).items():
            if own is not values[name]:
                own.copy_(values[name])
        for path, layer in self._model.named_modules():
            live = self._live.get_submodule(path)
            for name, buffer in tables_of(live)[1].items():
                if name not in _STATISTICS:
                    tables_of(layer)[1][name] = None if buffer is None else buffer.clone()
            if type(live).get_extra_state is not nn.Module.get_extra_state:
                layer.set_extra_state(copy.deepcopy(live.get_extra_state()))
        return self._model

    @torch.no_grad()
    def _copy_model(self, earlier: dict[Tensor, Tensor]) -> None:
        with _Detaching():
            self._model, sources = copy.deepcopy(self._live), _averaged(self._live, self._match)
        self._model.requires_grad_(False).zero_grad()
        # The copy's own tensors, and no aliases: an RNN on CUDA moves its weights to new storage.
        # In half precision a small update would round away, so those get a wider twin.
        self._values: dict[str, Tensor] = {
            name: own.to(torch.promote_types(own.dtype, torch.float32))
            for name, own in _averaged(self._model, self._match).items()
        }
        self._sources = list(sources.values())
        self._places: list[tuple[dict[str, Any], str]] = []  # much quicker than a walk through the model
        for name, source in sources.items():
            self._values[name].copy_(earlier.get(source, source))
            layer, key = self._live.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
            self._places.append((next(table for table in tables_of(layer) if key in table), key))
        self._widens = any(source.dtype != self._values[name].dtype for name, source in sources.items())


class _Detaching(TorchFunctionMode):
    """`deepcopy` refuses a tensor that was computed from parameters, as the weight of a pruned layer is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _averaged(model: nn.Module, match: Sequence[str] = ()) -> dict[str, Tensor]:
    statistics = {name: each for name, each in model.named_buffers() if name.split(".")[-1] in _STATISTICS}
    tensors: dict[str, Tensor] = dict(model.named_parameters()) | statistics
    return {
        name: each
        for name, each in tensors.items()
        if (each.is_floating_point() or each.is_complex())
        and (not match or any(fnmatchcase(name, pattern) for pattern in match))
    }
