"""Tuning that only a CUDA device has."""

import ctypes

import torch
from torch import Tensor

_WAIT_FLAGS = {"spin": 1, "yield": 2, "block": 4}  # the driver's CU_CTX_SCHED_*
_MOST_SHAPES = 16


def set_wait_mode(index: int, mode: str) -> bool:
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


class Uploader:
    """Copies batches to the GPU without waiting for the kernels that are queued there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shapes: set[torch.Size] = set()

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.is_nested or tensor.layout is not torch.strided:
            return tensor.to(self._device)
        if tensor.ndim > 2 and len(self._shapes) <= _MOST_SHAPES:
            self._shapes.add(tensor.shape)
            if len(self._shapes) > _MOST_SHAPES:  # cuDNN would search anew for each shape
                torch.backends.cudnn.benchmark = False
        if tensor.is_cpu and tensor.is_contiguous():
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)
