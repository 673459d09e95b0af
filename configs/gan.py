"""A small DCGAN for grey pictures of 28x28, and the step function of each of its two turns."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits


class Pair(nn.Module):
    def __init__(self, noise: int = 64, width: int = 32) -> None:
        super().__init__()
        self.noise = noise
        self.g = nn.Sequential(
            nn.Linear(noise, 2 * width * 7 * 7, bias=False),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(width, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.d = nn.Sequential(
            nn.Conv2d(1, width, 4, 2, 1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 1),
        )
        for weights in self.parameters():
            if weights.ndim > 1:
                nn.init.normal_(weights, std=0.02)


def d_step(model: Pair, batch: list[Tensor], context: Any) -> Tensor:
    real = batch[0] * 2 - 1
    fake = context.shared["fake"] = model.g(torch.randn(len(real), model.noise, device=real.device))
    return _loss(model.d(real), 1.0) + _loss(model.d(fake.detach()), 0.0)


def g_step(model: Pair, batch: list[Tensor], context: Any) -> Tensor:
    """The same fakes, as the discriminator sees them after its update."""
    return _loss(model.d(context.shared["fake"]), 1.0)


def _loss(scores: Tensor, label: float) -> Tensor:
    return binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))
