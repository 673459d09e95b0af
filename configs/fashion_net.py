"""The network of fashion_mnist.yaml: plain PyTorch, with nothing from the trainer."""

import torch
from torch import nn


def block(inputs: int, outputs: int, pool: bool) -> nn.Sequential:
    # Pooling first leaves the normalisation a quarter of the pixels.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class FashionNet(nn.Module):
    """Three convolutions and two linear layers, for 1x28x28 images."""

    def __init__(self, classes: int, dropout: float = 0.2) -> None:
        super().__init__()
        self.features = nn.Sequential(
            block(1, 24, pool=True),
            block(24, 48, pool=True),
            block(48, 64, pool=False),
        )
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 128, bias=False),
            nn.BatchNorm1d(128),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(128, classes),
        )
        self.to(memory_format=torch.channels_last)  # on a CPU, convolution and pooling are faster this way

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images))
