"""Randomness is derived, never saved: that is what makes resume, rewind and replay exact."""

import hashlib
import random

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


class Seeder:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self._device_type = device.type

    def reseed(self, purpose: str, *parts: object) -> None:
        seed = derive(self.seed, purpose, *parts)
        seed_host(seed)
        if self._device_type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self._device_type == "mps":
            torch.mps.manual_seed(seed)
