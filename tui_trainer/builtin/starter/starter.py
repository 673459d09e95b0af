"""Plain PyTorch. Put your own data set and model here, or point the config at the files that hold them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset


class Spirals(Dataset[tuple[Tensor, Tensor]]):
    """Points on interleaved spirals, each with the number of its spiral."""

    def __init__(self, points: int, classes: int) -> None:
        self.classes = classes
        self.labels = torch.arange(points) % classes
        radius = torch.rand(points)  # the trainer seeds this from the config's `seed`
        angle = 2 * torch.pi * (self.labels / classes + 1.5 * radius) + 0.35 * torch.randn(points)
        self.points = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index], self.labels[index]


class Net(nn.Module):
    def __init__(self, hidden: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, classes),
        )

    def forward(self, points: Tensor) -> Any:
        return self.layers(points)


def step(model: nn.Module, batch: tuple[Tensor, Tensor], context: Any) -> dict[str, Tensor]:
    """Used once the config says `step:`. It runs in training and in evaluation."""
    points, labels = batch
    scores = model(points)
    return {
        "loss": context.loss(scores, labels),
        "output": scores,  # these two feed `metrics`
        "target": labels,
        "confidence": scores.softmax(1).amax(1).mean(),  # any further number is logged and charted
    }
