"""A job with a known delay in any of its places. `spend(place)` is called in each."""

import contextlib
import time

import torch
import torch.distributed as dist

from tests.support.parts import net, points
from tests.support.training import small_job

HOOKS = ("after_batch", "before_update", "step_end", "entering", "leaving")


class Clock:
    """In place of the timer's own, so that the figures are exact on any machine."""

    def __init__(self, delays):
        self.now, self.delays = 0.0, delays

    def __call__(self):
        return self.now

    def __deepcopy__(self, memo):
        return self

    def spend(self, place):
        self.now += self.delays.get(place, 0.0)


class Delayed(torch.nn.Module):
    def __init__(self, spend):
        super().__init__()
        self.net, self.spend = net(), spend

    def forward(self, inputs):
        self.spend("forward" if self.training else "evaluation")
        output = self.net(inputs)
        if output.requires_grad:
            output.register_hook(lambda _: self.spend("backward"))
        return output


class Loaded:
    """Batches of four."""

    def __init__(self, spend):
        self.points, self.spend = points(48), spend

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if index % 4 == 0:
            self.spend("data")
        return self.points[index]


class Hooked:
    def __init__(self, spend):
        self.spend = spend

    def start(self, run):
        run.optimizer.register_step_post_hook(lambda *_: self.spend("update"))

    @contextlib.contextmanager
    def around_step(self, run):
        self.spend("entering")
        yield
        self.spend("leaving")

    def after_batch(self, run, batch, result, context):
        if context.training:
            self.spend("after_batch")

    def before_update(self, run):
        self.spend("before_update")

    def step_end(self, run, applied):
        self.spend("step_end")


def delayed_job(spend, **keys):
    """Three epochs of twelve batches."""
    data = {"train": Loaded(spend), "val": points(4), "batch_size": 4, "shuffle": False}
    callbacks = {"quick": Hooked(lambda _: None), "slow": Hooked(spend)}
    return small_job(data=data, model=Delayed(spend), callbacks=callbacks, optimizer="SGD") | keys


class Dawdling:
    def __init__(self, seconds):
        self.seconds = seconds

    def step_end(self, run, applied):
        time.sleep(self.seconds)


class SlowOnRank(Delayed):
    def __init__(self, rank, seconds):
        super().__init__(lambda place: time.sleep(seconds * (place == "forward" and dist.get_rank() == rank)))


class SlowCallbackOnRank:
    def __init__(self, rank, seconds):
        self.rank, self.seconds = rank, seconds

    def step_end(self, run, applied):
        time.sleep(self.seconds * (dist.get_rank() == self.rank))
