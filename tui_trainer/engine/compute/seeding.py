"""Randomness is derived, never saved: that is what makes resume, rewind and replay exact."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import get_worker_info


def derive(*parts: object) -> int:
    """A seed of 32 bits, which is all that the CPU generator uses."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def seed_host(seed: int) -> None:
    """Python, NumPy and torch's CPU generator. `torch.manual_seed` takes twenty times as long."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def keeping_host_generators() -> Iterator[None]:
    python, numpy, own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)


@contextlib.contextmanager
def keeping_all_generators() -> Iterator[None]:
    """Also a GPU's, if it is in use: asking an untouched one would take memory on it."""
    module = torch.get_device_module(torch.accelerator.current_accelerator() or "cpu")
    with keeping_host_generators(), contextlib.ExitStack() as undo:
        if hasattr(module, "get_rng_state_all") and module.is_initialized():
            undo.callback(module.set_rng_state_all, module.get_rng_state_all())
        yield


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
        # Seeding the generator itself has cuDNN rebuild an RNN's dropout state, which takes longer than
        # a step. This handle shares its seed and its offset, and leaves that state alone.
        torch.cuda.init()
        torch.cuda.default_generators[device.index].graphsafe_get_state().manual_seed(seed)
    elif hasattr(module := torch.get_device_module(device), "manual_seed"):
        module.manual_seed(seed)


def seed_fetch(seed: int, device: torch.device | None) -> None:
    """A loader worker must leave the device alone."""
    seed_host(seed)
    if device is not None and get_worker_info() is None:
        seed_device(device, seed)


class Seeder:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self._device = seed, None if device.type == "cpu" else device

    def reseed(self, purpose: str, *parts: object) -> None:
        seed_host(seed := derive(self.seed, purpose, *parts))
        if self._device is not None:
            seed_device(self._device, seed)

    def reseed_device(self, purpose: str, *parts: object) -> None:
        if self._device is not None:
            seed_device(self._device, derive(self.seed, purpose, *parts))
