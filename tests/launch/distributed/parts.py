"""Parts that show what each rank does, or that fail on one."""

import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def note(directory, value):
    with Path(directory, f"rank-{rank()}.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps(value) + "\n")


def numbered(count=22, poisoned=None):
    """Inputs, a label, the sample's number, and how many tokens it stands for."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 4, generator=generator)
    labels, tokens = inputs[:, :3].argmax(1), torch.randint(1, 30, (count,), generator=generator)
    if poisoned is not None:
        inputs[poisoned] = torch.nan
    return torch.utils.data.TensorDataset(inputs, labels, torch.arange(count), tokens)


class NumberedStream(torch.utils.data.IterableDataset):
    def __init__(self, count=22):
        self.samples = numbered(count)

    def __iter__(self):
        return iter(self.samples)


def loader(distributed_sampler=False):
    samples = numbered()
    sampler = torch.utils.data.DistributedSampler(samples) if distributed_sampler else None
    return torch.utils.data.DataLoader(samples, batch_size=4, sampler=sampler)


def downloaded(directory, seconds=0.5):
    """Notes whether this rank found the file missing."""
    file = Path(directory, "download")
    note(directory, not file.exists())
    if not file.exists():
        time.sleep(seconds)
        file.touch()
    return numbered()


def by_tokens(model, batch, context):
    losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return {"loss": (losses * batch[3]).sum() / batch[3].sum(), "count": batch[3].sum()}


def pooling(model, batch, context):
    """Talks to the other ranks, as a contrastive loss does."""
    output, size = model(batch[0]), torch.tensor(float(len(batch[0])))
    if context.training:
        dist.all_reduce(size)
    return functional.cross_entropy(output, batch[1], reduction="sum") / size


def failing_backward(model, batch, context):
    """The root of 0 is finite, and its slope is not. That is so for sample 11 alone."""
    output = model(batch[0])
    root = ((batch[2] != 11) * output.square().sum(1)).sqrt()
    return functional.cross_entropy(output, batch[1]) + root.mean()


def refusing(model, batch, context):
    """Once training has begun, rank 1 cannot evaluate."""
    is_unfit = rank() == 1 and not context.training and context.step
    return {"loss": context.loss(model(batch[0]), batch[1]), "figure": "text" if is_unfit else 0}


def noting_samples(model, batch, context, directory):
    """Also logs the share of sample 0."""
    if context.training:
        note(directory, [context.step, batch[2].tolist()])
    output = model(batch[0])
    figures = {"output": output, "target": batch[1], "first": (batch[2] == 0).double().mean()}
    return figures | {"loss": functional.cross_entropy(output, batch[1])}


class Correct:
    """A metric with a state, which knows nothing of ranks."""

    def reset(self):
        self.correct = 0

    def update(self, output, target):
        self.correct += int((output.argmax(1) == target).sum())

    def compute(self):
        return self.correct


class Branches(nn.Module):
    """Which branch runs depends on the batch, and the last never does."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 3) for _ in range(3))

    def forward(self, inputs):
        return self.branches[int(inputs[0, 0] > 0)](inputs)


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs).relu()


def with_own_norm():
    return nn.Sequential(nn.Linear(4, 8, bias=False), NormAndActivation(8), nn.Linear(8, 3))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(4, 3, sparse=True), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.table(inputs.argmax(1)) + self.linear(inputs)


def wide():
    """Large enough for several buckets of gradients."""
    return nn.Sequential(
        nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600), nn.Dropout(0.1), nn.Linear(600, 3)
    )


class Witness:
    """Notes after each step what this rank has, and how often it has talked to the others."""

    def __init__(self, directory):
        self._directory = directory

    def step_end(self, run, applied):
        groups = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
        state = {
            "step": run.step,
            "applied": applied,
            "lr": run.optimizer.param_groups[0]["lr"],
            "decay": run.optimizer.param_groups[0]["weight_decay"],
            "weights": sum(
                float(weights.detach().double().square().sum()) for weights in run.model.parameters()
            ),
            "collectives": [group._get_sequence_number_for_group() for group in groups],
        }
        note(self._directory, state)


class Mishap:
    """After a step, on one rank. With `once`, only while that file is missing."""

    def __init__(self, what, step, on=1, once=None):
        self._what, self._step, self._rank, self._once = what, step, on, once

    def step_end(self, run, applied):
        if (run.step, run.rank) != (self._step, self._rank) or (self._once and Path(self._once).exists()):
            return
        if self._once:
            Path(self._once).touch()
        action, *words = self._what.split()
        if action == "raise":
            print("last words")
            raise KeyError("no such label")
        if action == "send":
            run.send(*words)
        elif action == "hang":
            time.sleep(3600)
        else:
            os.kill(os.getpid(), signal.Signals[action])


class Slow:
    def step_end(self, run, applied):
        time.sleep(0.02)


class OwnScore:
    """Logs a figure that improves on rank 0 only until the second epoch."""

    def epoch_end(self, run):
        run.log("score", min(run.epoch, 2) if run.rank == 0 else run.epoch)


def norm_of_weights(model):
    return {"norm": model[0].weight.norm()}


class Growing(torch.utils.data.Dataset):
    def __init__(self):
        self.samples, self.scale = numbered(), 1

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, *rest = self.samples[index]
        return inputs * self.scale, *rest
