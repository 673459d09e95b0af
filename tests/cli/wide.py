"""Models whose memory can be worked out by hand."""

import torch
from torch import nn

WIDTH, ROWS = 64, 2048


def rows(count=ROWS):
    return torch.utils.data.TensorDataset(torch.ones(count, WIDTH), torch.zeros(count, dtype=torch.int64))


class Layer(nn.Module):
    """Keeps its input and three results for the backward pass, one of which is the next layer's input."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, inputs):
        return self.linear(inputs).tanh().tanh().tanh()


class Deep(nn.Module):
    def __init__(self, depth=10, frozen=0, tied=False, runs_out=None):
        super().__init__()
        if runs_out == "building":
            raise torch.OutOfMemoryError("no room")
        self.layers, self.runs_out = nn.Sequential(*(Layer() for _ in range(depth))), runs_out
        self.table = nn.Parameter(torch.zeros(frozen), requires_grad=False)
        if tied:
            self.layers[1].linear.weight = self.layers[0].linear.weight

    def forward(self, inputs):
        if self.runs_out == ("training" if self.training else "evaluation"):
            raise torch.OutOfMemoryError("no room")
        return self.layers(inputs)[:, :2]


def turn(model, batch, context):
    return context.loss(model(batch[0]), batch[1])
