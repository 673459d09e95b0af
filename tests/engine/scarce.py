"""A step function that runs out of memory where it is told to."""

import os

import torch


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def step(model, batch, context, fits=4, since=1, where="forward", rank=None):
    """From the step `since` on, only `fits` samples fit. It changes its batch, as users' steps may."""
    inputs, labels = batch[0].mul_(2), batch[1]
    output = model(inputs)
    is_here = rank is None or rank == int(os.environ.get("RANK", 0))
    if is_here and len(inputs) > fits and context.step >= since:
        if where == ("forward" if context.training else "evaluation"):
            out_of_memory()
        if where == "backward" and context.training:
            model[0].weight.register_hook(once())
    return {"loss": context.loss(output, labels), "output": output, "target": labels}


def once():
    """It fails when the later layers have their gradients."""
    armed = [True]
    return lambda _: out_of_memory() if armed and armed.pop() else None


class Counter:
    def __init__(self):
        self.samples = 0

    def after_batch(self, run, batch, result, context):
        self.samples += len(batch[0]) * context.training
        return {"seen": self.samples}

    def state_dict(self):
        return {"samples": self.samples}

    def load_state_dict(self, state):
        self.samples = state["samples"]


def scarce(name="step", **arguments):
    return {"_target_": f"{__file__}:{name}", **arguments}
