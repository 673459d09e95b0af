"""The picture, the network, a loss term and the periodic calls of image_fit.yaml."""

import math

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

TILE = 8


def load_picture(digits: Dataset, file: str | None = None, longest_side: int = 96) -> torch.Tensor:
    """Height x width x channels, in whole tiles: the file, or else a sheet of 12 x 12 digits."""
    if file is None:
        images = torch.cat([digits[index][0] for index in range(144)])
        return torch.cat([torch.cat(list(row), 1) for row in images.split(12)])[..., None]
    from PIL import Image, ImageOps  # only a picture of your own needs Pillow

    image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    image.thumbnail((longest_side, longest_side))
    image = image.resize([max(1, round(side / TILE)) * TILE for side in image.size])
    return torch.from_numpy(np.array(image)) / 255


class Tiles(Dataset):
    """A sample is one tile: where its pixels are, in -1..1, and their colours. `active` are those in use."""

    def __init__(self, picture: torch.Tensor) -> None:
        height, width, self.channels = picture.shape
        axes = torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)
        self.grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        self.places, self.colours = cut(self.grid), cut(picture)
        self.active = list(range(len(self.places)))

    def __len__(self) -> int:
        return len(self.active)

    def __getitem__(self, index: int):
        return self.places[self.active[index]], self.colours[self.active[index]]

    def state_dict(self) -> dict:
        return {"active": self.active}

    def load_state_dict(self, state: dict) -> None:
        self.active = state["active"]


def cut(picture: torch.Tensor) -> torch.Tensor:
    return torch.stack([tile for row in picture.split(TILE) for tile in row.split(TILE, 1)])


class SineNet(nn.Module):
    """From a pixel's place to its colour."""

    def __init__(self, channels: int, width: int = 128, depth: int = 3, frequency: float = 30.0) -> None:
        super().__init__()
        self.frequency = frequency
        self.layers = nn.ModuleList(nn.Linear(width if index else 2, width) for index in range(depth))
        self.head = nn.Linear(width, channels)
        for layer in [*self.layers[1:], self.head]:
            bound = math.sqrt(6 / width) / frequency
            nn.init.uniform_(layer.weight, -bound, bound)

    def forward(self, places):
        for layer in self.layers:
            places = torch.sin(self.frequency * layer(places))
        return self.head(places) + 0.5


def edge_loss(output, target):
    """The squared error of the steps between neighbouring pixels."""
    error = output - target
    return error.diff(dim=1).square().mean() + error.diff(dim=2).square().mean()


def prune(run, model, dataset: Tiles, psnr: float, least: int) -> dict:
    """Sets aside the tiles that are fitted to `psnr`. One that has drifted since comes back."""
    fitted = model(dataset.places.to(run.device)).cpu()
    errors = (fitted - dataset.colours).square().flatten(1).mean(1)
    count = max(least, int((errors > 10 ** (-psnr / 10)).sum()))
    dataset.active = sorted(errors.argsort(descending=True)[:count].tolist())
    return {"tiles": len(dataset)}


def draw(run, model) -> None:
    run.log_image("picture", model(run.dataset.grid.to(run.device)).movedim(-1, 0))
