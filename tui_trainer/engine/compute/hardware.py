"""The device and the precision that a job runs in."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.config import Config
from tui_trainer.config.schema import Settings
from tui_trainer.nested import map_tensors

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NO_CONTEXT = contextlib.nullcontext()
_WAIT_FLAGS = {"spin": 1, "yield": 2, "block": 4}  # the driver's CU_CTX_SCHED_*
_MOST_SHAPES = 16


def choose_device(config: Config, local_rank: int | None = None) -> torch.device:
    """`local_rank` is given when this process is one of several on its machine."""
    settings = config.settings
    name = settings.device
    if name == "auto":
        wants_gpus = isinstance(settings.devices, list)
        name = "cuda" if torch.cuda.is_available() or wants_gpus else "cpu"
        name = "mps" if name == "cpu" and local_rank is None and torch.backends.mps.is_available() else name
    device = torch.device(name)
    if device.type == "mps":
        if local_rank is not None:
            raise config.error("device", "torch cannot train on mps with several ranks")
        if not torch.backends.mps.is_available():
            raise config.error("device", "mps was asked for, but torch finds no Apple GPU")
        if settings.precision == "fp64":
            raise config.error("precision", "mps has no fp64")
    return _choose_gpu(config, device, local_rank) if device.type == "cuda" else device


def _choose_gpu(config: Config, device: torch.device, local_rank: int | None) -> torch.device:
    if not torch.cuda.is_available():
        cause = "this build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU"
        raise config.error("device", f"cuda was asked for, but {cause}")
    listed, found = config.settings.devices, torch.cuda.device_count()
    if isinstance(listed, list):
        index = listed[local_rank or 0]
    elif local_rank is not None and listed == 1 and found == 1:
        index = 0  # the launcher shows each rank only its own GPU
    else:
        index = (device.index or 0) + (local_rank or 0)
    if index >= found:
        raise config.error("device", f"there is no cuda:{index}; torch finds {found} GPUs")
    if (mode := config.settings.speed.cuda_wait) != "auto" and not _set_wait_mode(index, mode):
        raise config.error("speed.cuda_wait", f"the GPU's driver does not accept `{mode}`")
    return torch.device("cuda", index)


class Hardware:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.device = device
        self._settings = settings
        self._shapes: set[torch.Size] = set()  # of what went to a GPU
        self._autocast_type = _AUTOCAST_TYPES.get(settings.precision)
        self._double = settings.precision == "fp64"
        self._channels_last = settings.speed.channels_last
        self._batches_stay = device.type == "cpu" and not self._double and not self._channels_last

    def autocast(self) -> AbstractContextManager[Any]:
        if self._autocast_type is None:
            return _NO_CONTEXT
        return torch.autocast(self.device.type, dtype=self._autocast_type)

    def place_module(self, module: nn.Module) -> None:
        module.to(self.device)
        if self._double:
            module.double()
        if self._channels_last:
            module._apply(_images_channels_last)

    def place_batch(self, batch: Any) -> Any:
        return batch if self._batches_stay else map_tensors(batch, self._place_tensor)

    def _place_tensor(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor.to(self.device)
        if self.device.type == "mps" and tensor.dtype is torch.float64:
            tensor = tensor.float()
        may_pin = self.device.type == "cuda" and tensor.layout is torch.strided and not tensor.is_nested
        tensor = self._upload(tensor) if may_pin else tensor.to(self.device)
        if self._double and tensor.is_floating_point():
            tensor = tensor.double()
        return _images_channels_last(tensor) if self._channels_last else tensor

    def _upload(self, tensor: Tensor) -> Tensor:
        """To the GPU, without waiting for the kernels that are queued there."""
        if tensor.ndim > 2 and len(self._shapes) <= _MOST_SHAPES:
            self._shapes.add(tensor.shape)
            if len(self._shapes) > _MOST_SHAPES:  # cuDNN would search anew for each shape
                torch.backends.cudnn.benchmark = False
        if tensor.is_cpu and tensor.is_contiguous():
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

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
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
                undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = not settings.deterministic
                if settings.speed.tf32:
                    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                    torch.set_float32_matmul_precision("high")
            yield


def _images_channels_last(tensor: Tensor) -> Tensor:
    is_images = tensor.ndim == 4 and tensor.is_floating_point()
    return tensor.to(memory_format=torch.channels_last) if is_images else tensor


def _set_wait_mode(index: int, mode: str) -> bool:
    """False if the driver refuses. Torch has no call for this, and the mode lasts as long as the process."""
    try:
        driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        return not (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDevicePrimaryCtxSetFlags_v2(device, _WAIT_FLAGS[mode])
        )
    except (OSError, AttributeError):
        return False
