"""How long a checkpoint holds up training."""

import itertools
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, jobs
from benchmarks.figures import report

_TENSORS, _FLOATS = 250, 1_000_000
_STEPS_BETWEEN = 50


class _SaveWhenIdle:
    """Asks for a save once the one before is on the disk, and times a blocking save in between."""

    def __init__(self, rounds: int) -> None:
        self.asked_at: list[int] = []
        self.blocking: list[float] = []
        self._rounds, self._quiet_since = rounds, 0

    def step_end(self, run: Any, applied: bool) -> None:
        last = run.run_dir / f"checkpoints/step-{self.asked_at[-1] if self.asked_at else 0:08d}.pt"
        if not last.exists():
            self._quiet_since = run.step
        elif run.step - self._quiet_since == _STEPS_BETWEEN:
            self.blocking.append(_blocking_save(run.model.state_dict()))
        elif run.step - self._quiet_since > 2 * _STEPS_BETWEEN:
            if len(self.asked_at) == self._rounds:
                return run.send("stop")
            last.write_bytes(b"")  # a save that was asked for is kept, and these would fill the disk
            self.asked_at.append(run.step)
            run.send("save")
        return None


def pause(rounds: int) -> None:
    """The pause for saving 1 GB of state."""
    if shutil.disk_usage(".").free < 6e9:
        return print("  left out: it needs 6 GB of free disk")
    model, saver = jobs.small_net(), _SaveWhenIdle(rounds)
    model.ballast = torch.nn.ParameterList(torch.randn(_FLOATS) for _ in range(_TENSORS)).requires_grad_(
        False
    )
    del jobs.STAMPS[:]
    quiet = {"checkpoint": {"every_epochs": None}, "evaluation": {"every_epochs": None}}
    contenders.ours(model, jobs.fashion(), 10**9, callbacks={"saver": saver}, **quiet)
    gaps = [later - earlier for earlier, later in itertools.pairwise(jobs.STAMPS)]
    pauses = [gaps[step - 1] for step in saver.asked_at]
    report("a blocking torch.save with fsync", saver.blocking, "s")
    report("our pause", pauses, "s")
    return report(
        "as a share of the blocking save", [a / b for a, b in zip(pauses, saver.blocking, strict=False)]
    )


def _blocking_save(state: Any) -> float:
    began, path = time.monotonic(), Path("blocking.pt")
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.monotonic() - began
    path.unlink()
    return seconds
