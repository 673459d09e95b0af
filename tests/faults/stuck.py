"""A user's code that hangs or crashes on request. A test finds each line by the name in its comment."""

import ctypes
import os
import time
from pathlib import Path

import torch


def line(name):
    """As a report shows it."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = (number for number, words in enumerate(lines, 1) if words.endswith(f"# {name}"))
    return f"stuck.py:{number} in misbehave"


def misbehave(place):
    """Obeys the files `hang-PLACE`, `freeze-PLACE` and `crash-PLACE`."""
    hang, freeze = f"hang-{place}".encode(), Path(f"freeze-{place}")
    if os.access(hang, os.F_OK):  # or a healthy step might be seen at the next line
        while os.access(hang, os.F_OK): time.sleep(0.05)  # fmt: skip  # noqa: E701  # hang
    if freeze.exists():  # until the file goes, in one call that keeps the GIL
        wait = f"while [ -e {freeze} ] && kill -0 {os.getpid()}; do sleep 0.1; done 2>/dev/null".encode()
        ctypes.PyDLL(None).system(wait)  # freeze
    if Path(f"crash-{place}").exists():
        ctypes.memset(0, 0, 1)  # crash


def step(model, batch, context):
    time.sleep(0.02)
    misbehave(f"{context.split}-{torch.distributed.get_rank() if torch.distributed.is_initialized() else 0}")
    misbehave(f"{context.split}-step-{context.step}")
    output = model(batch[0])
    return {"loss": context.loss(output, batch[1]), "output": output, "target": batch[1]}


def collate(samples):
    misbehave("loading")
    return torch.utils.data.default_collate(samples)


def backend(graph, _):
    misbehave("compiling")
    return graph


class Pausing:
    """Pauses after a step if there is a file `pause`."""

    def step_end(self, run, applied):
        if Path("pause").exists():
            Path("pause").unlink()
            run.send("pause")


class Busy:
    """Takes as long as a test likes over things that are no stall."""

    def setup(self, run):
        misbehave("setup")

    def step_end(self, run, applied):
        if Path("hang-compiling").exists():
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))

    def state_dict(self):
        misbehave("saving")
        return {}

    def load_state_dict(self, state):
        pass
