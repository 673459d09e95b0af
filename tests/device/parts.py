"""Parts for configs, as a user would write them for a GPU."""

from collections import deque

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from tests.support.parts import Augmented, points


def pixels(count=10):
    """Images, with a class for each pixel."""
    images = torch.randn(count, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(images, images.argmax(1))


def masks(count=10):
    inputs, _ = points(count).tensors
    return TensorDataset(inputs, (inputs[:, :3] > 0).float())


def probabilities():
    return nn.Sequential(nn.Linear(4, 3), nn.Sigmoid())


class Noisy(IterableDataset):
    def __iter__(self):
        return ((inputs + 0.1 * torch.randn(4), label) for inputs, label in points())


def loader():
    return DataLoader(Augmented(), batch_size=4, shuffle=True)


class Counting(Dataset):
    """Each sample shows how many were read before it."""

    def __init__(self):
        self.points, self.reads = points(), 0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        self.reads += 1
        inputs, label = self.points[index]
        return inputs + 0.01 * self.reads, label

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Unreadable(Augmented):
    def __getitem__(self, index):
        if index == 9:
            raise OSError("sample 9 is unreadable")
        return super().__getitem__(index)


class Jittery(torch.optim.SGD):
    """Draws from a generator of the host in each update."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= 1 + 0.1 * torch.rand((), device="cpu").item()
        super().step()


class Remembering:
    """A step function and a callback, whose state is made at first use, in part on the device."""

    def __init__(self, poisoned_at=None):
        self.poisoned_at = poisoned_at
        self.state = {"recent": deque(maxlen=2), "on_host": []}

    def __call__(self, model, batch, context):
        scores = model(batch[0])
        loss = context.loss(scores, batch[1])
        if context.training:
            loss = loss + 0.01 * self._remember(scores.mean(0)).sum()
        return loss * torch.nan if context.training and context.step == self.poisoned_at else loss

    def step_end(self, run, applied):
        run.log("remembered", self._remember(run.model[0].bias).sum().item())

    def _remember(self, vector):
        self.state["recent"].append(vector.detach().clone())
        self.state["on_host"].append(vector.detach().cpu().clone())
        torch.stack(self.state["on_host"])
        return torch.stack([*self.state["recent"], vector]).mean(0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Centring(nn.Linear):
    """Its running mean is extra state, and is made at first use."""

    mean = None

    def forward(self, inputs):
        if self.training:
            self.mean = inputs.mean(0) if self.mean is None else self.mean.lerp(inputs.mean(0), 0.1)
        return super().forward(inputs - self.mean)

    def get_extra_state(self):
        return {"mean": self.mean}

    def set_extra_state(self, state):
        self.mean = state["mean"]


class Made(IterableDataset):
    def __init__(self, device):
        self.device = device

    def __iter__(self):
        return ((inputs.to(self.device), label.to(self.device)) for inputs, label in points())


def add_up(run, model, totals):
    totals["bias"] = totals.get("bias", 0) + model[0].bias
    return {"total": totals["bias"].sum()}


def with_a_cpu_tensor(model, batch, context):
    return context.loss(model(batch[0]) + torch.ones(3), batch[1])


def with_a_read(model, batch, context):
    loss = context.loss(model(batch[0]), batch[1])
    return {"loss": loss, "seen": loss.item()}
