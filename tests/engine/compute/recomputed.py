"""Layers with all that a second pass could disturb."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)
        self.last = nn.Linear(8, width)

    def forward(self, inputs):
        return inputs + self.last(self.drop(self.norm(self.first(inputs)).tanh()))


class Cumulative(Block):
    def __init__(self):
        super().__init__()
        self.norm.momentum = None


class Spectral(Block):
    def __init__(self):
        super().__init__()
        parametrizations.spectral_norm(self.first)
        nn.utils.spectral_norm(self.last)  # the older one is a hook


class Pruned(Block):
    def __init__(self):
        super().__init__()
        prune.l1_unstructured(self.first, "weight", 0.5)


class Remembering(Block):
    """Its output depends on what it changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("scale", torch.ones(4))
        self.calls, self.sizes, self.generator = 0, [], torch.Generator().manual_seed(1)

    def forward(self, inputs):
        self.calls += 1
        self.sizes.append(len(inputs))
        self.centre.data.lerp_(inputs.detach().mean(0), 0.5)
        self.scale = self.scale * 0.99
        noise = torch.rand(4, generator=self.generator).to(inputs.device) + random.random() + np.random.rand()
        return super().forward((inputs - self.centre) * self.scale * noise / (self.calls + len(self.sizes)))


class Centring(Block):
    """The same, in a way that the compiler can trace."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, inputs):
        self.centre.lerp_(inputs.detach().mean(0), 0.5)
        return super().forward((inputs - self.centre).sin())


class Stateless(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)


class Hooked(Block):
    """Each hook changes the result in another way."""

    def __init__(self):
        super().__init__()
        self.first.register_forward_pre_hook(lambda _, inputs: inputs[0].sin())
        self.first.register_forward_hook(lambda _, inputs, output: output.sigmoid())
        self.norm.register_forward_hook(self.double)
        self.drop.register_forward_pre_hook(self.draw)

    def double(self, layer, inputs, output):
        output.mul_(2)

    def draw(self, layer, inputs):
        torch.rand(3, device=inputs[0].device)


class Adapted(Block):
    """As under LoRA: the first block's input needs no gradient, and only a side path trains."""

    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)

    def forward(self, inputs):
        return super().forward(inputs + self.up(self.down(inputs)))


class InPlace(Block):
    def forward(self, inputs):
        return super().forward(inputs.relu_())


class Stack(nn.Module):
    def __init__(self, kind="Block", depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(globals()[kind]() for _ in range(depth))
        self.head = nn.Linear(4, 3)

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs)
        return self.head(inputs)


def penalised(model, batch, context):
    with torch.enable_grad():
        scores = model(inputs := batch[0].clone().requires_grad_())
        (slope,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
    return {"loss": context.loss(scores, batch[1]) + slope.square().mean()}


def twice(model, batch, context):
    """Both passes come before the backward pass, and the second is in another mode."""
    was_training, loss = model.training, context.loss(model(batch[0]), batch[1])
    loss = loss + context.loss(model.eval()(batch[0].flip(0)), batch[1].flip(0))
    model.train(was_training)
    return loss
