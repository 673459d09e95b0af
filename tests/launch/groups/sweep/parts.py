"""A step function that goes wrong, or waits, on request."""

import os
import signal
import time
from pathlib import Path

import torch


def step(model, batch, context, fault=None, gate=None, token=None):
    """With a `gate`, it crawls from step 3 on until that file exists."""
    if gate and context.step >= 3 and not Path(gate).exists():
        time.sleep(0.25)
    if fault and context.step >= 2 and not Path("mended").exists():
        if fault == "raise":
            raise RuntimeError(f"=broken with {token}")
        if fault == "memory":
            raise torch.OutOfMemoryError("tried to allocate 9 GiB")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exit":
            os._exit(0)
    loss = context.loss(model(batch[0]), batch[1])
    return loss * float("nan") if fault == "nan" else loss


def fussy(width):
    return torch.nn.Linear(4, width) if width > 0 else "no model"
