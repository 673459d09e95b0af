"""A copy of state that training can no longer change, and that `weights_only=True` can load."""

import contextlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tui_trainer.engine.compute.frozen import fingerprints, rebuilt
from tui_trainer.engine.compute.shards import Piece, Stored, is_sharded, laid_out, own_part
from tui_trainer.errors import Refusal
from tui_trainer.nested import map_tensors, named_tensors

_TAG = "__tui_trainer__"
_LEFT_OUT = "__left_out__"
_PLAIN = (type(None), bool, int, float, str, bytes, complex, torch.dtype, torch.device, torch.Size)
_PLAIN_TENSORS = (Tensor, nn.Parameter)  # a subclass may have no address, and keep its data in attributes
_SMALLEST_BYTES = 1 << 16

Form = tuple[torch.dtype, torch.Size]


class StagingPool:
    """Memory for one snapshot after another: fresh pages cost more than the copying. For one thread."""

    def __init__(self, *, borrows: bool = False) -> None:
        """If it `borrows`, shards in host memory are not copied, and must not change meanwhile."""
        self.borrows = borrows
        self._free: defaultdict[Form, list[Tensor]] = defaultdict(list)
        self._lent: list[Tensor] = []

    def copy(self, tensor: Tensor) -> Tensor:
        """On the CPU."""
        tensor = tensor.detach()
        if (form := form_of(tensor)) is None:
            return tensor.to("cpu", copy=True)
        free = self._free[form]
        self._lent.append(free.pop().copy_(tensor) if free else tensor.to("cpu", copy=True))
        return self._lent[-1]

    def release(self, *, reuse: bool) -> None:
        """Ends the last snapshot's loan. Without `reuse` it lives on, and keeps its memory."""
        if reuse:
            self._free.clear()
            for tensor in self._lent:
                self._free[tensor.dtype, tensor.shape].append(tensor)
        self._lent = []

    def reserve(self, forms: Iterable[Form]) -> None:
        for (dtype, shape), count in Counter(forms).items():
            free = self._free[dtype, shape]
            free += [torch.zeros(shape, dtype=dtype, device="cpu") for _ in range(count - len(free))]


def form_of(value: object) -> Form | None:
    """None for all but large, plain tensors."""
    if type(value) is not Tensor or not _is_dense(value) or value.is_nested:
        return None
    return (value.dtype, value.shape) if value.nbytes >= _SMALLEST_BYTES and value.is_contiguous() else None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def snapshot(state: Any, pool: StagingPool | None = None) -> Any:
    """Tensors that were tied stay tied. Raises `Refusal` for an object that is not data."""
    return _Copier(pool or StagingPool()).copy(state, "state")


class _Copier:
    def __init__(self, pool: StagingPool) -> None:
        self._pool = pool
        self._seen: dict[object, tuple[Tensor, Tensor]] = {}

    def copy(self, value: Any, path: str) -> Any:
        match value:
            case _ if type(value) in _PLAIN:
                return value
            case Tensor() if is_sharded(value):
                return Piece(value.shape, self._tensor(own_part(value), may_borrow=self._pool.borrows))
            case Tensor():
                copy = value if value.is_cpu and type(value) is not Tensor else self._tensor(value)
                return copy if type(copy) is Tensor else self._subclass(copy, path)
            case Mapping():
                items = {self.copy(key, path): self.copy(one, f"{path}.{key}") for key, one in value.items()}
                is_counter = isinstance(value, Counter)
                return {_TAG: "counter", "value": items} if is_counter else _versioned_like(value, items)
            case list() | tuple():
                copied = [self.copy(item, f"{path}[{index}]") for index, item in enumerate(value)]
                return copied if isinstance(value, list) else tuple(copied)
            case np.ndarray() if not value.dtype.hasobject and not value.dtype.names:
                raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
                return {_TAG: "array", "value": raw, "dtype": value.dtype.str, "shape": value.shape}
            case np.generic():
                return self.copy(value.item(), path)
            case PurePath():
                return {_TAG: "path", "value": str(value)}
            case set() | frozenset():
                return {_TAG: "set", "value": self.copy(list(value), path)}
            case deque():
                return {_TAG: "deque", "value": self.copy(list(value), path), "maxlen": value.maxlen}
            case str() | int() | float():  # of a subclass
                return next(kind(value) for kind in (str, int, float) if isinstance(value, kind))
        raise Refusal(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold safely; "
            "a state_dict may have tensors, arrays, numbers, text, and lists and dicts of those"
        )

    def _tensor(self, tensor: Tensor, *, may_borrow: bool = False) -> Tensor:
        key: object = id(tensor)
        if type(tensor) in _PLAIN_TENSORS and _is_dense(tensor):
            key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._seen:
            # Holding the original keeps its address from being reused by another tensor.
            self._seen[key] = tensor, tensor if may_borrow and tensor.is_cpu else self._pool.copy(tensor)
        return self._seen[key][1]

    def _subclass(self, value: Tensor, path: str) -> Any:
        """Taken apart as pickle would, since a safe file holds no classes."""
        if isinstance(value, nn.Parameter) and type(value.detach()) is Tensor:
            return self._tensor(value)
        with torch._C.DisableTorchFunctionSubclass():
            is_wrapper = value.data_ptr() == 0 and value.numel() > 0
            return {
                _TAG: "tensor",
                "class": (type(value).__module__, type(value).__qualname__),
                "value": None if is_wrapper else self._tensor(value.as_subclass(Tensor)),
                "form": (value.shape, value.stride(), value.dtype),
                "attributes": self.copy(vars(value), path),
            }


def _versioned_like(original: Any, items: Any) -> Any:
    """A module's state dict keeps its layers' versions in an attribute."""
    if hasattr(original, "_metadata"):
        items = OrderedDict(items)
        items._metadata = original._metadata
    return items


def map_leaves(
    state: Any,
    function: Callable[[str, Any], Any],
    is_leaf: Callable[[Any], bool] = lambda _: False,
    path: str = "",
) -> Any:
    """A copy of a snapshot, with `function(path, leaf)` for all that is no container."""
    if type(state) in (list, tuple):
        places = enumerate(state)
        return type(state)(map_leaves(one, function, is_leaf, f"{path}/{index}") for index, one in places)
    if not isinstance(state, dict) or is_leaf(state):
        return function(path, state)
    items = {key: map_leaves(one, function, is_leaf, f"{path}/{key}") for key, one in state.items()}
    return _versioned_like(state, items)


def whole(state: Any) -> Any:
    """With the tensors that a checkpoint holds in shards read whole."""
    return map_leaves(state, lambda _, leaf: leaf.whole() if isinstance(leaf, Stored) else leaf)


def without(weights: dict[str, Any], left_out: Mapping[str, int]) -> dict[str, Any]:
    """A state dict with fingerprints in the place of some entries. They lie where torch ignores them."""
    if not (left_out := {name: mark for name, mark in left_out.items() if name in weights}):
        return weights
    rest: Any = OrderedDict((name, value) for name, value in weights.items() if name not in left_out)
    rest._metadata = {**getattr(weights, "_metadata", {}), _LEFT_OUT: left_out}
    return rest  # type: ignore[no-any-return]


def without_copies(state: Any, left_out: Mapping[str, int]) -> Any:
    """As `without`, for any dict in it that has those very values by their names, as an EMA's has."""
    if not left_out or type(state) not in (dict, OrderedDict):
        return state
    named = {name: one for name, one in state.items() if name in left_out and isinstance(one, Tensor)}
    same = {name: mark for name, mark in fingerprints(named).items() if mark == left_out[name]}
    items = {key: without_copies(one, left_out) for key, one in state.items()}
    return without(_versioned_like(state, items), same)


def with_copies(state: Any, weights: Mapping[str, Any]) -> Any:
    """The inverse of `without_copies`, given the model's complete state dict."""
    if type(state) not in (dict, OrderedDict):
        return state
    items = {key: with_copies(one, weights) for key, one in state.items()}
    return _versioned_like(state, {name: weights[name].clone() for name in left_out_of(state)} | items)


def left_out_of(weights: object) -> dict[str, int]:
    return dict(getattr(weights, "_metadata", {}).get(_LEFT_OUT, {}))


def completed(
    weights: Any, model: nn.Module, originals: Mapping[str, Tensor] = {}, *, strict: bool = True
) -> Any:
    """The inverse of `without`. Raises `Refusal` if the model has other values, unless not `strict`."""
    if not (left_out := left_out_of(weights)):
        return weights
    state = _versioned_like(weights, rebuilt(left_out, model, originals, strict=strict) | weights)
    state._metadata = {key: one for key, one in weights._metadata.items() if key != _LEFT_OUT}
    return state


def _restored_subclass(saved: dict[str, Any]) -> Tensor:
    """Of a class that the job has loaded anyway. None of its code runs."""
    module, name = saved["class"]
    kinds: list[type[Tensor]] = [Tensor]
    for kind in kinds:
        kinds += kind.__subclasses__()
    named = [kind for kind in kinds if kind.__qualname__ == name]
    if not named:
        raise Refusal(f"the checkpoint holds a {name} of {module}, which this job has not imported")
    kind = ([kind for kind in named if kind.__module__ == module] or named)[-1]
    shape, strides, dtype = saved["form"]
    if saved["value"] is None:
        tensor = Tensor._make_wrapper_subclass(kind, shape, strides=strides, dtype=dtype)
    else:
        tensor = saved["value"].as_subclass(kind)
    vars(tensor).update(restored(saved["attributes"]))
    return tensor


def device_paths(state: Any) -> list[str]:
    """Where it has tensors that are not on the CPU."""
    return [path for path, tensor in named_tensors(state) if not tensor.is_cpu]


def load_into(part: Any, saved: Any, device: torch.device, paths: Collection[str] | None = None) -> None:
    """Its tensors at `paths` go back to the device. Without `paths`, those that the part has there now."""
    state = restored(saved)
    if isinstance(part, nn.Module) and isinstance(state, dict):
        live = dict(part.named_parameters(remove_duplicate=False))
        state = _versioned_like(state, {name: laid_out(one, live.get(name)) for name, one in state.items()})
    if device.type != "cpu":
        if paths is None:
            with contextlib.suppress(AttributeError):  # it may have no state before its first use
                paths = device_paths(part.state_dict())
        wanted = set(paths or ())
        if isinstance(part, nn.Module):  # it copies into these, but takes its extra state as it comes
            own = (
                *part.named_parameters(remove_duplicate=False),
                *part.named_buffers(remove_duplicate=False),
            )
            wanted -= set(device_paths(dict(own)))
        moved = {id(tensor): tensor.to(device) for path, tensor in named_tensors(state) if path in wanted}
        state = map_tensors(state, lambda tensor: moved.get(id(tensor), tensor))
    part.load_state_dict(state)


def restored(value: Any) -> Any:
    """The inverse of `snapshot`. Tensors stay on the CPU."""
    if type(value) in (list, tuple):
        return type(value)(map(restored, value))
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "array":
            return value["value"].numpy().view(value["dtype"]).reshape(value["shape"])
        case "tensor":
            return _restored_subclass(value)
        case "path":
            return Path(value["value"])
        case "set":
            return set(restored(value["value"]))
        case "deque":
            return deque(restored(value["value"]), value["maxlen"])
        case "counter":
            return Counter(value["value"])
    return _versioned_like(value, type(value)((key, restored(item)) for key, item in value.items()))
