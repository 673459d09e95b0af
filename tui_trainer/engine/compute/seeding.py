"""Randomness is derived, never saved: that is what makes resume, rewind and replay exact."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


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


class Seeder:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self._device = seed, device
        self._seed_device = getattr(torch.get_device_module(device), "manual_seed", None)

    def reseed(self, purpose: str, *parts: object) -> None:
        seed = derive(self.seed, purpose, *parts)
        seed_host(seed)
        if self._seed_device is None:
            return
        if self._device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            # Seeding the generator itself has cuDNN rebuild an RNN's dropout state, which takes longer than
            # a step. This handle shares its seed and its offset, and leaves that state alone.
            torch.cuda.init()
            torch.cuda.default_generators[self._device.index].graphsafe_get_state().manual_seed(seed)
        else:
            self._seed_device(seed)
