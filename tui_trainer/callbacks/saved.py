"""Further objects and plain data in each checkpoint."""

from collections import deque
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tui_trainer import Callback


class Saved(Callback):
    """Objects with `state_dict`, and plain data, by name.

    Whatever can change is restored in place, so other parts that hold the same object see it.
    """

    def __init__(self, **objects: Any) -> None:
        if not objects:
            raise ValueError("name what to save, as in `tokenizer: {_ref_: vars.tokenizer}`")
        self._objects = objects
        for name, one in objects.items():
            if hasattr(one, "state_dict") and not hasattr(one, "load_state_dict"):
                raise ValueError(f"{name} has state_dict, but no load_state_dict")

    def state_dict(self) -> dict[str, Any]:
        return {
            name: one.state_dict() if hasattr(one, "state_dict") else one
            for name, one in self._objects.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, one in self._objects.items():
            _restore(one, state[name])


def _restore(one: Any, saved: Any) -> None:
    if hasattr(one, "load_state_dict"):
        one.load_state_dict(saved)
    elif isinstance(one, Tensor):
        with torch.no_grad():
            (one if one.shape == saved.shape else one.resize_as_(saved.to(one))).copy_(saved)
    elif isinstance(one, np.ndarray):
        one[...] = saved
    elif isinstance(one, MutableMapping | set):
        one.clear()
        one.update(saved)
    elif isinstance(one, list | deque):
        one.clear()
        one.extend(saved)
    elif isinstance(one, tuple):
        for item, saved_item in zip(one, saved, strict=True):
            _restore(item, saved_item)
