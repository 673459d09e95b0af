"""A copy of state that training can no longer change, and that `weights_only=True` can load."""

from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tui_trainer.errors import Refusal

_TAG = "__tui_trainer__"
_PLAIN = (type(None), bool, int, float, str, bytes, complex, torch.dtype, torch.device, torch.Size)


def snapshot(state: Any) -> Any:
    """Tensors that were tied stay tied. Raises `Refusal` for an object that is not data."""
    return _copy(state, "state", {})


def _copy(value: Any, path: str, seen: dict[object, tuple[Tensor, Tensor]]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return _copy_tensor(value, seen)
    if isinstance(value, Mapping):
        items = {_copy(key, path, seen): _copy(item, f"{path}.{key}", seen) for key, item in value.items()}
        if hasattr(value, "_metadata"):  # a module's state dict keeps its layers' versions there
            versioned: Any = OrderedDict(items)
            versioned._metadata = value._metadata
            return versioned
        return {_TAG: "counter", "value": items} if isinstance(value, Counter) else items
    if isinstance(value, list | tuple):
        copied = [_copy(item, f"{path}[{index}]", seen) for index, item in enumerate(value)]
        return copied if isinstance(value, list) else tuple(copied)
    return _copy_other(value, path, seen)


def _copy_tensor(tensor: Tensor, seen: dict[object, tuple[Tensor, Tensor]]) -> Tensor:
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized
    key = (
        (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if is_dense
        else id(tensor)
    )
    if key not in seen:
        # Holding the original keeps its address from being reused by another tensor.
        seen[key] = tensor, tensor.detach().to("cpu", copy=True)
    return seen[key][1]


def _copy_other(value: Any, path: str, seen: dict[object, tuple[Tensor, Tensor]]) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_TAG: "array", "value": raw, "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.generic):
        return _copy(value.item(), path, seen)
    if isinstance(value, PurePath):
        return {_TAG: "path", "value": str(value)}
    if isinstance(value, set | frozenset):
        return {_TAG: "set", "value": _copy(list(value), path, seen)}
    if isinstance(value, deque):
        return {_TAG: "deque", "value": _copy(list(value), path, seen), "maxlen": value.maxlen}
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise Refusal(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold safely; "
        "a state_dict may have tensors, arrays, numbers, text, and lists and dicts of those"
    )


def restored(value: Any) -> Any:
    """The inverse of `snapshot`. Tensors stay on the CPU."""
    if type(value) in (list, tuple):
        return type(value)(map(restored, value))
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "array":
            return value["value"].numpy().view(value["dtype"]).reshape(value["shape"])
        case "path":
            return Path(value["value"])
        case "set":
            return set(restored(value["value"]))
        case "deque":
            return deque(restored(value["value"]), value["maxlen"])
        case "counter":
            return Counter(value["value"])
    copy = type(value)((key, restored(item)) for key, item in value.items())
    if hasattr(value, "_metadata"):
        copy._metadata = value._metadata  # type: ignore[attr-defined]
    return copy
