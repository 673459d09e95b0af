"""The two networks of distill.yaml."""

from torch import nn


def teacher(classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.4),
        nn.Linear(32 * 4 * 4, classes),
    )


class Student(nn.Module):
    def __init__(self, classes: int, width: int = 48) -> None:
        super().__init__()
        self.first = nn.Linear(64, width)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes))

    def forward(self, images):
        return self.rest(self.first(images.flatten(1)))
