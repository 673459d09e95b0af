"""A model with a frozen part that comes from a file, and callbacks that do things to that part."""

import torch
from torch import nn


def on_a_base(path):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))
    model[0].load_state_dict(torch.load(path))
    model[0].requires_grad_(False)
    return model


class At:
    """After a step, does something to a layer."""

    def __init__(self, step, what, layer=0):
        self._step, self._what, self._layer = step, what, layer

    def step_end(self, run, applied):
        if run.step == self._step:
            layer = run.model[self._layer]
            if self._what == "halve":
                layer.weight.data.mul_(0.5)
            else:
                layer.requires_grad_(self._what == "release")
