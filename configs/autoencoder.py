"""The data and the network of autoencoder.yaml."""

import torch
from torch import nn
from torch.utils.data import Dataset


class Denoising(Dataset):
    """A sample is the image with noise, the image itself, and the label, which only the probe sees."""

    def __init__(self, images: Dataset, noise: float) -> None:
        self.images, self.noise = images, noise

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int):
        image, label = self.images[index]
        return image + self.noise * torch.randn_like(image), image, label


class Autoencoder(nn.Module):
    def __init__(self, code: int = 16, width: int = 128) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.GELU(), nn.Linear(width, code))
        self.decoder = nn.Sequential(nn.Linear(code, width), nn.GELU(), nn.Linear(width, 64), nn.Sigmoid())

    def forward(self, images):
        return self.decoder(self.encoder(images)).view_as(images)
