"""Small parts for configs, as a user would write them."""

import random

import numpy as np
import torch
from torch import nn

from tui_trainer.builtin.data.digits import Digits


def points(count=22, seed=0):
    """Four features and one of three classes each."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


class Augmented(torch.utils.data.Dataset):
    """Draws from all three global generators."""

    def __init__(self, count=22, seed=0):
        self.points = points(count, seed)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs + 0.05 * (torch.randn(4) + random.random() + np.random.rand()), label


def net(dropout=0.0, batch_norm=False):
    norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def scored(model, batch, context, scores):
    """A step function that also logs the epoch's entry of `scores`."""
    return {"loss": context.loss(model(batch[0]), batch[1]), "score": float(scores[context.epoch - 1])}


class Annealed:
    """A step function with a state."""

    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch, context):
        self.calls += context.training
        return {"loss": context.loss(model(batch[0]) * 0.9**self.calls, batch[1]), "calls": self.calls}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def shuffled_digits(count):
    images, labels = Digits("train").tensors
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(images[:count], labels[:count][order])
