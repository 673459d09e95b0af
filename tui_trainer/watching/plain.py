"""Saves a loop that the script wrote itself, where only the optimizers are known to us."""

from __future__ import annotations

import contextlib
import gc
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .probe import place

FORMAT = 1


class PlainLoop:
    def __init__(self) -> None:
        # In the order of their first updates. What the script lets go of, we must not keep in memory.
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.first: Callable[[], Any] = lambda: None  # the one whose updates are the steps

    def add(self, optimizer: Any) -> None:
        self.optimizers[optimizer] = None

    def prepare_save(self) -> None:
        pass

    def save(self, stem: str, step: int) -> str:
        path, aside = f"{stem}.pt", f"{stem}.unfinished"
        if place()[0] == 0:
            optimizers = sorted(self.optimizers, key=lambda optimizer: optimizer is not self.first())
            content = {"format": FORMAT, "step": step, **_states(optimizers)}
            try:
                with open(aside, "wb") as file:
                    torch.save(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(aside, path)
            except RuntimeError as error:  # from closing the archive, which hides a "no space left" before it
                raise error.__context__ or error from None
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(aside)
        return path

    def stop(self) -> bool:
        return False


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_sharded(parameter: Any) -> bool:
    return any(hasattr(parameter, name) for name in ("to_local", "_is_flat_param", "_fsdp_flattened"))


def _states(optimizers: list[Any]) -> dict[str, Any]:
    """`model` and `optimizer` are the first ones. Lists of all of them are there if they have company."""
    trained = {id(one): one for optimizer in optimizers for one in parameters_of(optimizer)}
    models = _models(trained)
    states: dict[str, Any] = {"optimizer": optimizers[0].state_dict()}
    states["model"] = models[0].state_dict() if models else {}
    if len(models) > 1:
        states["all_models"] = [model.state_dict() for model in models]
    if len(optimizers) > 1:
        states["all_optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
    owned = {id(parameter) for model in models for parameter in model.parameters()}
    if loose := [parameter.detach() for key, parameter in trained.items() if key not in owned]:
        states["parameters"] = loose
    return states


def _models(trained: dict[int, Any]) -> list[nn.Module]:
    """The outermost modules that hold these parameters, in their order, without torch's wrappers."""
    holders = []
    for module in _all_objects():
        if issubclass(type(module), nn.Module) and not _is_wrapper(module):
            with contextlib.suppress(Exception):  # one that is half built, or a proxy of TorchScript
                if held := trained.keys() & map(id, module.parameters()):
                    size = 0 if isinstance(module, torch.fx.GraphModule) else len(list(module.modules()))
                    holders.append((len(held), size, held, module))  # a graph may be the compiler's copy
    holders.sort(key=lambda holder: holder[:2], reverse=True)
    found: list[nn.Module] = []
    covered: set[int] = set()
    for key in trained:
        if key not in covered and (holder := next((one for one in holders if key in one[2]), None)):
            covered |= holder[2]
            found.append(holder[3])
    return found


def _all_objects() -> list[Any]:
    if not gc.get_freeze_count():
        return gc.get_objects()
    gc.unfreeze()
    found = gc.get_objects()
    gc.freeze()
    return found


def _is_wrapper(module: nn.Module) -> bool:
    is_parallel = isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    return is_parallel or type(module).__module__.startswith("torch._dynamo")
