"""The device and the precision that a job runs in, and the way of a batch to that device."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.config.schema import Settings
from tui_trainer.engine.compute.devices import caller
from tui_trainer.errors import Refusal
from tui_trainer.nested import map_tensors, named_tensors

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Older ones reuse a cast that was made under `no_grad`, which cuts its weight off from the gradient.
_CACHE_CASTS = torch.__version__ >= "2.13"
_NO_CONTEXT = contextlib.nullcontext()
_MOST_SHAPES = 16
_OWN_STREAM_BYTES = 1 << 20  # a smaller copy is over sooner than a stream is switched


class Hardware:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.device, self.is_cpu = device, device.type == "cpu"
        self._settings = settings
        self._shapes: set[tuple[torch.Size, ...]] = set()  # of the batches so far
        self._autocast_type = _AUTOCAST_TYPES.get(settings.precision)
        self._double = settings.precision == "fp64"
        self._channels_last = settings.speed.channels_last
        self._batches_stay = self.is_cpu and not self._double and not self._channels_last

    def autocast(self) -> AbstractContextManager[Any]:
        if self._autocast_type is None:
            return _NO_CONTEXT
        return torch.autocast(self.device.type, dtype=self._autocast_type, cache_enabled=_CACHE_CASTS)

    def default_device(self) -> AbstractContextManager[Any]:
        """Around the user's model and loss, which may count on `torch.set_default_device`."""
        return _NO_CONTEXT if caller.default_device is None else self.device

    def event_maker(self) -> Callable[[], Any] | None:
        """Of events that note when the device's queue reaches them, if it has such."""
        kind = getattr(torch.get_device_module(self.device), "Event", None)
        return functools.partial(kind, enable_timing=True) if kind and has_streams(self.device) else None

    def place_module(self, module: nn.Module, *, move: bool = True) -> None:
        if move:
            module.to(self.device)
        if self._double:
            module.double()
        if self._channels_last:
            module._apply(_images_channels_last)

    def place_batch(self, batch: Any) -> Any:
        if self._batches_stay:
            return batch
        if torch.backends.cudnn.benchmark and not self.is_cpu:
            self._shapes.add(tuple(one.shape for _, one in named_tensors(batch) if not one.is_nested))
            # Each new shape costs cuDNN a search.
            torch.backends.cudnn.benchmark = len(self._shapes) <= _MOST_SHAPES
        return map_tensors(batch, self._place_tensor)

    def _place_tensor(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor.to(self.device)
        tensor = upload(tensor, self.device)
        if self._double and tensor.is_floating_point():
            tensor = tensor.double()
        return _images_channels_last(tensor) if self._channels_last else tensor

    @contextlib.contextmanager
    def tuned(self) -> Iterator[None]:
        """Sets torch's global switches, and puts them back for the program that called `fit`."""
        settings, cudnn = self._settings, torch.backends.cudnn
        with contextlib.ExitStack() as undo:
            if settings.speed.threads is not None:
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(settings.speed.threads)
            if settings.deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                was_on = torch.are_deterministic_algorithms_enabled()
                undo.callback(torch.use_deterministic_algorithms, was_on)
                torch.use_deterministic_algorithms(True)
            if not self.is_cpu:
                if hasattr(module := torch.get_device_module(self.device), "set_device"):
                    module.set_device(self.device)
                undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = not settings.deterministic
            if self.device.type == "cuda" and settings.speed.tf32:
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("high")
            try:
                self.autocast()
            except (AssertionError, RuntimeError) as error:
                raise Refusal(f"precision: {self.device} has no {settings.precision}: {error}") from None
            yield


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Stream")


def upload(tensor: Tensor, device: torch.device, *, pin: bool = True) -> Tensor:
    """Where the device has streams, this waits for nothing, and a large copy runs beside the computing."""
    if device.type == "mps" and tensor.dtype is torch.float64:
        tensor = tensor.float()
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if not (pin and is_dense and tensor.is_cpu and has_streams(device)):
        return tensor.to(device)
    pinned = (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()  # a view may span a data set
    if tensor.nbytes < _OWN_STREAM_BYTES:
        return pinned.to(device, non_blocking=True)
    module = torch.get_device_module(device)
    computing, copying = module.current_stream(device), _copying_stream(device)
    with module.stream(copying):
        placed = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    placed.record_stream(computing)  # or its memory could be handed out again while still in use
    return placed


@functools.cache
def _copying_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def _images_channels_last(tensor: Tensor) -> Tensor:
    is_images = tensor.ndim == 4 and tensor.is_floating_point()
    return tensor.to(memory_format=torch.channels_last) if is_images else tensor
