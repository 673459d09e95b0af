"""What `tui-trainer run` costs a script. As a program, this file is that script."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import contenders, jobs
from benchmarks.figures import report

_TURNS = 6  # in a round: a machine's speed drifts, so turns are short and many
_SETTLING_SECONDS = 0.3


def a_script(rounds: int) -> None:
    """A script under `run`, whose hooks are taken out for the turns before and after each watched one."""
    command = [sys.executable, "-m", "tui_trainer", "run", sys.executable, "-m", __name__, str(rounds)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)


def _bare(steps: int) -> None:
    """A step with almost no work, on which a few microseconds stand out from the noise."""
    weights = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 1e-3)
    for _ in range(steps):
        jobs.STAMPS.append(time.monotonic())
        optimizer.zero_grad()
        weights.sum().backward()
        optimizer.step()


def _small(loop: Callable[..., None], steps: int) -> None:
    loop(jobs.small_net(), jobs.fashion(), steps)


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    probe = sys.modules["_tui_trainer_watching.probe"].start(os.environ["TUI_TRAINER_WATCHER"])
    yield
    probe.close()
    probe.patches.undo.close()
    time.sleep(_SETTLING_SECONDS)  # the watcher writes what is left, which must not slow the next turn


def _turn(train: Callable[[int], None], steps: int) -> float:
    """Microseconds a step. The first third does not count, as the watcher is not yet at work beside it."""
    del jobs.STAMPS[:]
    train(steps + 1)
    return 1e6 * (jobs.STAMPS[-1] - jobs.STAMPS[steps // 3]) / (steps - steps // 3)


def _take_turns(rounds: int) -> None:
    sys.modules["_tui_trainer_watching.probe"].active.patches.undo.close()
    loops = {"bare step": (_bare, 4500), "small job": (partial(_small, contenders.plain), 600)}
    for name, loop in loops.items():
        alone, watched = [_turn(*loop)], []
        for _ in range(rounds * _TURNS):
            with _watched():
                watched.append(_turn(*loop))
            alone.append(_turn(*loop))
        pairs = [((alone[index] + alone[index + 1]) / 2, own) for index, own in enumerate(watched)]
        report(f"{name}: alone", alone, "µs", 0)
        report(f"{name}: watching adds", [own - without for without, own in pairs], "µs", 0)
        report(f"{name}: speed when watched", [without / own for without, own in pairs])


if __name__ == "__main__":
    _take_turns(int(sys.argv[1]))
