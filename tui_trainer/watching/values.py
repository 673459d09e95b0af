"""A script's numbers on their way out. Those on a GPU are kept there, and read many at once."""

from __future__ import annotations

import math
import numbers
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .channel import Message

_READ = frozenset({float, type(None)})
_READ_SECONDS = 0.5
_READ_STEPS = 10  # slow steps wait for this many, or for the seconds below
_LONGEST_SECONDS = 10.0


def number(value: Any) -> Any:
    """A float, a tensor that stays on its device, or None for what is not one real number."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        value = value.item() if getattr(value, "size", None) == 1 else value  # of NumPy
        return float(value) if isinstance(value, numbers.Real) else None
    if value.numel() != 1 or value.is_complex() or value.is_meta or hasattr(value, "fake_mode"):
        return None
    if type(value) is not torch.Tensor and hasattr(value, "to_local"):
        value = value.to_local()  # reading a sharded tensor would wait for the other ranks
    if value.is_cpu:
        return float(value.item())
    if value.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # it has no value yet, and a read would end the capture
    return value.detach().to(torch.float32, copy=True).reshape(())  # the script may change it in place


def total(first: Any, second: Any) -> Any:
    """Of two results of `number`."""
    if first is None or second is None:
        return second if first is None else first
    return first + (second.to(first.device) if hasattr(first, "to") and hasattr(second, "to") else second)


def named_numbers(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from named_numbers(value, f"{prefix}{name}/")
        elif (found := number(value)) is not None:
            yield f"{prefix}{name}", found


class Backlog:
    """Passes on messages that end in a dict of `number`s, in order, once those are floats."""

    def __init__(self, post: Callable[[Message], None]) -> None:
        self._post = post
        self._waiting: list[Message] = []
        self._steps, self._read_at = 0, -math.inf
        self._lock = threading.RLock()

    def add(self, message: Message) -> None:
        if not self._waiting and _READ.issuperset(map(type, message[-1].values())):
            self._post(message)
            return
        with self._lock:
            self._waiting.append(message)
            self._steps += message[0] == "step"
            waited = time.monotonic() - self._read_at
            if waited >= (_READ_SECONDS if self._steps >= _READ_STEPS else _LONGEST_SECONDS):
                self.read()

    def read(self) -> None:
        """Once from each device."""
        with self._lock:
            places: dict[Any, list[tuple[dict[str, Any], str]]] = {}
            for *_, values in self._waiting:
                for name, value in values.items():
                    if type(value) not in _READ:
                        places.setdefault(value.device, []).append((values, name))
            if any(
                device.type == "cuda" and sys.modules["torch"].cuda.is_current_stream_capturing()
                for device in places
            ):
                return
            for found in places.values():
                stacked = sys.modules["torch"].stack([values[name] for values, name in found])
                for (values, name), value in zip(found, stacked.cpu().tolist()):
                    values[name] = value
            for message in self._waiting:
                self._post(message)
            self._waiting, self._steps, self._read_at = [], 0, time.monotonic()
