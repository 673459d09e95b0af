"""Forward hooks within a layer that runs twice.

One that only looks is left out of the second pass. One that takes part in the computing, as pruning's does,
must run again. The first pass shows which is which.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules import module as all_modules

from tui_trainer.engine.compute.moment import device_generators
from tui_trainer.nested import named_tensors, tables_of, versions


class ForwardHooks:
    def __init__(self, layer: nn.Module) -> None:
        self._layers = set(layer.modules())
        self._taking_part: set[tuple[int, nn.Module]] = set()

    @contextlib.contextmanager
    def through(self, *, again: bool) -> Iterator[None]:
        tables = [all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks]
        tables += [table for part in self._layers for table in (part._forward_pre_hooks, part._forward_hooks)]
        hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
        for table, key, hook in hooks:
            table[key] = functools.partial(self._call, again, key, hook)
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:  # a hook may remove itself
                    table[key] = hook

    def _call(self, again: bool, key: int, hook: Callable[..., Any], layer: nn.Module, *given: Any) -> Any:
        if layer not in self._layers:  # a global hook
            return hook(layer, *given)
        if again and (key, layer) not in self._taking_part:
            return None
        before = None if again else self._traces(given)
        # What a hook saves for the backward pass is kept, as both passes must save the same tensors.
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            result = hook(layer, *given)
        if not again and ((result is not None and result is not given[-1]) or self._traces(given) != before):
            self._taking_part.add((key, layer))
        return result

    def _traces(self, given: Any) -> list[Any]:
        """Differs after a change in place, an assignment to a layer, or a random draw."""
        tensors = [tensor for _, tensor in named_tensors(given)]
        tables = [table for part in self._layers for table in (vars(part), *tables_of(part))]
        buffers = [one for part in self._layers for one in tables_of(part)[1].values() if one is not None]
        generators = [torch.get_rng_state(), *device_generators(tensors).values()]
        _, numpy_keys, *numpy_rest = np.random.get_state()
        return [
            versions(tensor for tensor in (*tensors, *buffers) if not tensor.is_inference()),
            [list(map(id, table.values())) for table in tables],
            [state.numpy().tobytes() for state in generators],
            (random.getstate(), bytes(np.asarray(numpy_keys)), numpy_rest),
        ]
