"""Parts that go wrong in a known place, as a user's code might."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn

MARK = 77.0  # in a sample's first feature: finite, but the faulty parts react to it


def points(count=22, nan=(), inf=(), marked=()):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    labels = inputs[:, :3].argmax(1)
    inputs[list(nan), 1], inputs[list(inf), 1], inputs[list(marked), 0] = torch.nan, torch.inf, MARK
    return torch.utils.data.TensorDataset(inputs, labels)


def is_marked(inputs):
    return inputs[:, :1] == MARK


class BadForward(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, hidden, marked):
        return (hidden.masked_fill_ if self.in_place else hidden.masked_fill)(marked, torch.nan)


class BadBackward(nn.Module):
    """Finite going forward, but the root of 0 has no finite slope."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, hidden, marked):
        return hidden * (self.gain * ~marked).sqrt()


class Net(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.first = nn.Linear(4, 8)
        self.gate = BadBackward() if fault == "backward" else BadForward(fault == "in place")
        self.head = nn.Sequential(
            OrderedDict(norm=nn.BatchNorm1d(8), drop=nn.Dropout(0.2), out=nn.Linear(8, 3))
        )

    def forward(self, inputs):
        hidden, marked = self.first(inputs), is_marked(inputs)
        if self.fault == "glue":
            hidden = hidden.masked_fill(marked, torch.nan)
        return self.head(self.gate(hidden, marked & (self.fault in ("forward", "in place", "backward"))))


class Restless(Net):
    """Has state that is neither a parameter nor a buffer, and changes its input."""

    def __init__(self):
        super().__init__("forward")
        self.calls, self.noise = 0, torch.Generator().manual_seed(1)

    def forward(self, inputs):
        self.calls += 1
        inputs[:, 1:] *= 1.01
        return super().forward(inputs) * 0.99**self.calls + 0.1 * torch.rand(3, generator=self.noise)


class Averaging(nn.Linear):
    """Replaces its buffers, in the three ways there are."""

    def __init__(self):
        super().__init__(4, 3)
        for name in ("assigned", "swapped"):
            self.register_buffer(name, torch.zeros(4))
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("constant", torch.ones(1).expand(4))

    def forward(self, inputs):
        if self.training:
            self.assigned = self.assigned + inputs.mean(0)
            self.swapped.data = self.swapped + inputs.mean(0)
            self.growing.resize_(len(self.growing) + 1)[-1] = inputs.mean()
        return super().forward(inputs)


def bad_loss(output, target, batch):
    losses = nn.functional.cross_entropy(output, target, reduction="none")
    return (losses / ~is_marked(batch[0])[:, 0]).mean()


def batches(marked=()):
    """Whole batches, which the trainer gets as they are."""
    inputs, labels = points(20, marked=marked).tensors
    return list(zip(inputs.split(4), labels.split(4), strict=True))


def reciprocal(optimizer, pole):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (pole - epoch))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for inputs, label in points():
            yield inputs + 0.05 * torch.randn(4), label


@dataclass
class Example:
    inputs: torch.Tensor
    labels: torch.Tensor
    mask: torch.Tensor


def collate_examples(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return Example(inputs, labels, torch.tensor([0, 0, 0, -torch.inf]).expand(len(labels), 4))


def example_step(model, batch, context):
    return context.loss(model(batch.inputs + batch.mask.exp() - batch.mask.exp().round()), batch.labels)


def scaled_step(model, batch, context, factors):
    """`factors` has pairs of a step and what multiplies its loss."""
    factor = float(dict(factors).get(context.step, 1)) if context.training else 1.0
    return context.loss(model(batch[0]), batch[1]) * factor


class Fragile:
    """At these steps, a rate above `limit` multiplies the weights by `damage`."""

    def __init__(self, steps, limit, damage="nan"):
        self.steps, self.limit, self.damage = steps, limit, float(damage)

    def step_end(self, run, applied):
        if run.step in self.steps and run.optimizer.param_groups[0]["lr"] > self.limit:
            with torch.no_grad():
                list(run.model.parameters())[-2].mul_(self.damage)


class Sender:
    def __init__(self, step, words):
        self.step, self.words = step, words

    def step_end(self, run, applied):
        if run.step == self.step:
            run.send(*self.words)
