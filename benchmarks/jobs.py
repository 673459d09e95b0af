"""The models and data that every contender gets. The models note when each step begins."""

import atexit
import functools
import json
import time
from array import array
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from tui_trainer.builtin.data.mnist import FashionMNIST

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
BATCH_SIZE = 64
STAMPS = array("d")


class Stamped(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, images: Tensor) -> Tensor:
        STAMPS.append(time.monotonic())
        return self.inner(images)


def small_net(stamps_file: str | None = None) -> nn.Module:
    if stamps_file is not None:
        atexit.register(lambda: Path(stamps_file).write_text(json.dumps(STAMPS.tolist())))
    return Stamped(nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))


def tiny_net() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def conv_net() -> nn.Module:
    from configs.fashion_net import FashionNet

    return Stamped(FashionNet(10))


class Slow(nn.Linear):
    """About a hundred steps a second."""

    def forward(self, inputs: Tensor) -> Tensor:
        time.sleep(0.0092)
        return super().forward(inputs.flatten(1))


@functools.cache
def fashion(count: int = 60_000) -> TensorDataset:
    return TensorDataset(*(tensor[:count] for tensor in FashionMNIST("train").tensors))


class ItemByItem(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, whole: TensorDataset) -> None:
        self._images, self._labels = whole.tensors

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._images[index], self._labels[index]
