"""Which device a job gets. Each accelerator is reached through torch's module for it, such as `torch.xpu`."""

import contextlib
import ctypes
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tui_trainer.config import Config
from tui_trainer.config.schema import DEVICE_NAMES

_WAIT_FLAGS = {"spin": 1, "yield": 2, "block": 4}  # the driver's CU_CTX_SCHED_*


@dataclass
class Caller:
    """What `fit`'s caller had chosen. Torch keeps these for each thread, and the engine has its own."""

    current_index: int = 0
    default_device: torch.device | None = None


caller = Caller()


@contextlib.contextmanager
def following_the_caller() -> Iterator[None]:
    accelerator = _accelerator()
    module = torch.get_device_module(accelerator)
    # Asking an untouched GPU would take memory on it.
    if hasattr(module, "is_initialized") and module.is_initialized():
        caller.current_index = module.current_device()
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(accelerator):
        warnings.warn("torch.autocast around fit() does not reach training; set `precision`", stacklevel=6)
    if not (empty := torch.empty(0)).is_cpu:
        caller.default_device = empty.device
    try:
        with torch.device("cpu") if caller.default_device else contextlib.nullcontext():
            yield
    finally:
        vars(caller).update(vars(Caller()))


def _accelerator() -> str:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return "cpu" if found is None else found.type


def choose_device(config: Config, local_rank: int | None = None) -> torch.device:
    """`local_rank` is given when this process is one of several on its machine."""
    settings, name = config.settings, config.settings.device
    if name == "auto":
        name = _accelerator()
        if name == "cpu" and isinstance(settings.devices, list):
            name = "cuda"
        elif local_rank is not None and not _has_collectives(name):
            name = "cpu"
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        raise config.error("device", f"must be {DEVICE_NAMES}, not {name!r}") from None
    if device.type == "cpu":
        return device
    if local_rank is not None and not _has_collectives(device.type):
        raise config.error("device", f"torch cannot train on {device.type} with several ranks")
    if not module.is_available():
        lacks_cuda = device.type == "cuda" and not torch.backends.cuda.is_built()
        cause = "this build of torch has no CUDA" if lacks_cuda else "torch finds no GPU of that kind"
        raise config.error("device", f"{device.type} was asked for, but {cause}")
    if device.type == "mps" and settings.precision == "fp64":
        raise config.error("precision", "mps has no fp64")

    listed, found = settings.devices, module.device_count()
    if isinstance(listed, list):
        index = listed[local_rank or 0]
    elif local_rank is None:
        index = caller.current_index if device.index is None else device.index
    elif listed == 1 and found == 1:
        index = 0  # the launcher shows each rank only its own GPU
    else:
        index = (device.index or 0) + local_rank
    if index >= found:
        raise config.error("device", f"there is no {device.type}:{index}; torch finds {found} GPUs")
    if device.type == "cuda" and (mode := settings.speed.cuda_wait) != "auto" and not _set_wait(index, mode):
        raise config.error("speed.cuda_wait", f"the GPU's driver does not accept `{mode}`")
    return torch.device(device.type, index)


def _has_collectives(kind: str) -> bool:
    return kind != "mps" and kind in torch.distributed.Backend.default_device_backend_map


def _set_wait(index: int, mode: str) -> bool:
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
