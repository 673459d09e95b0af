"""Models and callbacks for sharded runs."""

import os
import shutil
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


def text(count, seed=0):
    tokens = torch.randint(0, 11, (count, 7), generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 7), nn.Linear(7, 4)
        self.gate = nn.Linear(4, 1)  # one row, so that a rank has none of it

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) * self.gate(x).sigmoid()


class Tied(nn.Module):
    """Its first and last layer share a weight."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.last.weight = self.first.weight
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.last(x))


def on_meta(forgetful=False):
    with torch.device("meta"):
        model = Tied()
        if forgetful:
            model.scale = nn.Parameter(torch.ones(3))
    return model


def partly_frozen():
    model = Tied()
    model.blocks[0].requires_grad_(False)
    return model


def in_place():
    """Its linear layers return views, which the next layer changes."""
    return nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.Linear(2, 5), nn.ReLU(inplace=True), nn.Linear(5, 5),
        nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(10, 3),
    )  # fmt: skip


class Tempered(nn.Module):
    """A loss with a parameter."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, output, target):
        return functional.cross_entropy(output * self.scale, target)


class Wayward(Tied):
    """From its `start`th pass on, it does what sharding cannot follow."""

    def __init__(self, how, start=1):
        super().__init__()
        self._how, self._passes = how, -start
        self.experts = nn.ParameterList([torch.ones(4), torch.ones(4)])

    def forward(self, x):
        self._passes += 1
        how, rank = self._how if self._passes >= 0 else "", torch.distributed.get_rank()
        if how == "clamps":
            self.blocks[1].up.register_forward_pre_hook(lambda up, _: (up.weight.data.clamp_(0), None)[1])
        if how == "decays":
            self.head.weight.data.mul_(0.9)
        for expert in [self.experts[rank]] if how == "routes" else self.experts:
            x = x * expert
        blocks = {"swaps": [self.blocks[rank], self.blocks[1 - rank]]}
        blocks["generates"] = self.blocks if self.training else [*self.blocks] * (1 + rank)
        for block in blocks.get(how, self.blocks):
            x = block(x)
        return self.head(self.first(x))


def with_norm(model, batch, context):
    loss = functional.cross_entropy(model(batch[0]), batch[1])
    return {"loss": loss, "norm": model.blocks[0].up.weight.norm()}


class Holding:
    def setup(self, run):
        self.weights = list(run.model.parameters())


class LoggingAPart:
    def start(self, run):
        run.log("norm", run.model.head.weight.norm())


class Centred(nn.Module):
    """Its buffer follows the rank's batches, and bears on training."""

    def __init__(self, row_stride=4):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("centre", torch.zeros(4).as_strided((1, 4), (row_stride, 1)))

    def forward(self, x):
        output = self.linear(x - self.centre)
        if self.training:
            self.centre.lerp_(x.mean(0, keepdim=True), 0.5)
        return output


class Release:
    def __init__(self, step):
        self._step = step

    def step_end(self, run, applied):
        if run.step == self._step:
            run.model.requires_grad_(True)


class Delete:
    """The run's folder, once the save of the first epoch is over."""

    def __init__(self, step):
        self._step = step

    def step_end(self, run, applied):
        if (run.step, run.rank) == (self._step, 0):
            while '"best_step":4' not in (run.run_dir / "events.jsonl").read_text():
                time.sleep(0.01)
            shutil.rmtree(run.run_dir, ignore_errors=True)


class CheckShare:
    def step_end(self, run, applied):
        for parameter in run.model.parameters():
            state = run.optimizer.state[parameter]
            for tensor in (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]):
                assert len(tensor.to_local()) <= -(-len(parameter) // run.ranks)


class Trouble:
    """In this rank's save of a step, once: before a `shard` or the `checkpoint` takes its name."""

    def __init__(self, plan, directory):
        self._plan, self._directory = plan, Path(directory)

    def start(self, run):
        replace = getattr(os.replace, "original", os.replace)

        def replace_or_fail(source, name, **options):
            for index, (step, rank, file, what) in enumerate(self._plan):
                is_file = str(name) == f"step-{step:08d}.pt"
                if file == "shard" and str(name).startswith("rank-"):
                    shards = run.run_dir / f"checkpoints/step-{step:08d}.shards"
                    is_file = (shards / source).exists()
                mark = self._directory / f"trouble-{index}"
                if is_file and rank == run.rank and self._directory.exists() and not mark.exists():
                    mark.touch()
                    if what == "full":
                        raise OSError(28, os.strerror(28))
                    os.kill(os.getpid(), signal.SIGKILL)
            replace(source, name, **options)

        replace_or_fail.original = replace
        os.replace = replace_or_fail

    def finish(self, run):
        os.replace = os.replace.original
