"""A user's code that a test can hold up, or make fail, by leaving files in the working directory."""

import os
import threading
import time
from pathlib import Path

import torch


def trap(place):
    """Waits as long as `hold-PLACE` is there, and runs the code in `do-PLACE`."""
    if Path(f"hold-{place}").exists():
        Path(f"held-{place}").touch()
        while Path(f"hold-{place}").exists():
            time.sleep(0.01)
    if (order := Path(f"do-{place}")).exists():
        code = order.read_text()
        order.unlink()
        exec(code)


def step(model, batch, context):
    if Path("slowly").exists():
        time.sleep(0.02)  # which leaves the processor to the tests
    output = model(batch[0])
    trap(context.split)
    return {"loss": context.loss(output, batch[1]), "output": output, "target": batch[1]}


def collate(samples):
    trap("loading")
    return torch.utils.data.default_collate(samples)


class Traps:
    def setup(self, run):
        trap("setup")
        if Path("slowly").exists():  # so never in the tests' own process
            os.fsync = _trapped(os.fsync)

    def finish(self, run):
        trap("finish")


def _trapped(fsync):
    def before_the_checkpoint_appears(descriptor):
        is_saving = threading.current_thread().name.startswith("checkpoints")
        if is_saving and any(Path().rglob("checkpoints/.*.unfinished")):
            trap("save")
        fsync(descriptor)

    return before_the_checkpoint_appears
