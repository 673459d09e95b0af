"""All that a call of a layer starts from, kept so that the call can be repeated without leaving a trace."""

import contextlib
import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tui_trainer.engine.compute.seeding import keeping_host_generators
from tui_trainer.nested import versions

_PLAIN = {type(None), bool, int, float, str, nn.Parameter}  # never copied
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DEEPEST = 3  # objects within objects, as in an encoder-decoder's cache of caches of layers


class Moment:
    """The arguments, the random generators, and the attributes and buffers of the layer and its parts."""

    def __init__(self, layer: nn.Module, arguments: Any) -> None:
        copier = _Copier()
        self._arguments = copier.copy(arguments, _DEEPEST)
        self._attributes = {part: copier.copy(vars(part)) for part in layer.modules()}
        self.inputs, self._versions = copier.inputs, versions(copier.inputs)
        self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._devices = device_generators(self.inputs)

    @property
    def inputs_changed(self) -> bool:
        return versions(self.inputs) != self._versions

    @contextlib.contextmanager
    def revisited(self) -> Iterator[Any]:
        """Gives the arguments. Meanwhile the layers hold copies, and what happens to those is dropped."""
        copier = _Copier()  # a double backward comes here twice
        arguments = copier.copy(self._arguments, _DEEPEST)
        with keeping_host_generators(), contextlib.ExitStack() as undo:
            for part, attributes in self._attributes.items():
                undo.callback(object.__setattr__, part, "__dict__", vars(part))
                object.__setattr__(part, "__dict__", copier.copy(attributes))
            undo.callback(_set_device_generators, device_generators(self.inputs))
            _set_device_generators(self._devices)
            random.setstate(self._host[0])
            np.random.set_state(self._host[1])
            torch.set_rng_state(self._host[2])
            yield arguments


def device_generators(tensors: Iterable[Tensor]) -> dict[torch.device, Tensor]:
    """Their states. Torch's checkpointing keeps these too, but not on every kind of device."""
    modules = {device: torch.get_device_module(device) for device in {one.device for one in tensors}}
    return {
        device: one.get_rng_state(device) for device, one in modules.items() if hasattr(one, "get_rng_state")
    }


def _set_device_generators(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        torch.get_device_module(device).set_rng_state(state, device)


class _Copier:
    """What was one object stays one: attention takes another path if `query is key`."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []  # these are not copied, since that would cost what is to be saved
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int | None = None) -> Any:
        """`depth` is given within the arguments, and says how far to look into objects such as a KV cache."""
        if type(value) in _PLAIN:
            return value
        if type(value) is OrderedDict and not value:  # most of a module is tables of hooks
            return OrderedDict()
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # for what contains itself
            self._copies[id(value)] = self._new(value, depth)
        return self._copies[id(value)]

    def _new(self, value: Any, depth: int | None) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, defaultdict):
            table = value.copy()
            for key, item in value.items():
                if type(item).__name__ == "DTensor" and isinstance(item, nn.Parameter):
                    return value  # sharding exchanges these parameters, and counts on finding them so
                if type(item) not in _PLAIN:
                    table[key] = self.copy(item, depth)
            return table
        if kind in (list, tuple):
            return kind([self.copy(item, depth) for item in value])
        if kind in (set, deque):
            return value.copy()
        if isinstance(value, Tensor):
            return self._tensor(value, is_input=depth is not None)
        if isinstance(value, _GENERATORS):
            return copy.deepcopy(value)
        if depth and hasattr(value, "__dict__") and not callable(value) and not hasattr(value, "__del__"):
            with contextlib.suppress(TypeError, copy.Error):
                if (twin := copy.copy(value)) is not value:
                    vars(twin).update({key: self.copy(item, depth - 1) for key, item in vars(value).items()})
                    return twin
        return value

    def _tensor(self, tensor: Tensor, *, is_input: bool) -> Tensor:
        if isinstance(tensor, nn.Parameter) or is_lazy(tensor) or tensor.is_inference():
            return tensor
        # Without its history, or a layer that keeps its last output would keep every step's graph.
        kept = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
        if is_input:
            self.inputs.append(kept)
        # No version counter shows BatchNorm's update of its statistics, or one through `.data`.
        return kept if is_input or kept.requires_grad else kept.clone()
