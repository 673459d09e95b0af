"""Parts with the habits that `check`, `eval` and `export` must cope with."""

import time
import weakref
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset


def own(name, **arguments):
    return {"_target_": f"{Path(__file__)}:{name}", **arguments}


def _points(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class OwnGenerator(Dataset):
    """Augments from a generator that no checkpoint knows of."""

    def __init__(self):
        self.points, self.generator = _points(200), torch.Generator().manual_seed(1)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs + torch.randn(4, generator=self.generator), label


class SavedGenerator(OwnGenerator):
    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class Slow(OwnGenerator):
    def __getitem__(self, index):
        time.sleep(0.005)
        return self.points[index]


class Stream(IterableDataset):
    def __iter__(self):
        yield from _points(30)


class Counting(nn.Linear):
    """Keeps a count in a plain attribute, which its state dict lacks."""

    def __init__(self):
        super().__init__(4, 3)
        self.calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs) / (1 + self.calls)


class OneAtATime(nn.Linear):
    """Stands for a model that fills its GPU."""

    alive: ClassVar = weakref.WeakSet()

    def __init__(self):
        super().__init__(4, 3)
        assert not self.alive
        self.alive.add(self)


class Faulty(nn.Linear):
    def __init__(self, when):
        super().__init__(4, 3)
        self.when = when

    def forward(self, inputs):
        if self.when == ("training" if self.training else "evaluation"):
            raise KeyError(f"a fault in {self.when}")
        return super().forward(inputs) * (float("nan") if self.when == "nan" else 1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("turned", torch.arange(6.0).reshape(2, 3).T)

    def forward(self, inputs):
        return self.last(self.norm(self.first(inputs)).tanh())


class WithNotes(nn.Linear):
    def get_extra_state(self):
        return {"vocabulary": ["a", "b"]}

    def set_extra_state(self, state):
        pass


def ramps(shape, low, high):
    """Each sample rises from `low` to `high`, and all have the label 2."""
    sample = torch.linspace(low, high, torch.Size(shape).numel()).reshape(shape)
    return TensorDataset(sample.expand(12, *shape).clone(), torch.full((12,), 2))
