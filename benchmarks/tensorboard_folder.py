"""Another program's TensorBoard folder."""

import re
import time
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from benchmarks.figures import report
from benchmarks.terminal import Terminal
from tui_trainer.run.tfrecord import framed

_TAGS = ("Loss/train", "Accuracy/train", "lr", "grad_norm")
_STEPS = 250_000
_CURVE = re.compile("[\u2801-\u28ff]")  # charts are drawn in Braille


def attaching(rounds: int) -> None:
    """`attach` to a million points, an event for each as torch writes them."""
    _write(folder := Path("logs"))
    first, whole, cpu, memory = [], [], [], []
    for _ in range(rounds):
        with Terminal("attach", folder) as terminal:
            whole.append(terminal.time_of("written") - terminal.began)  # in place of "reading"
            cpu.append(sum(terminal.worker().cpu_times()[:2]))
            memory.append(terminal.worker().memory_info().rss / 1e6)
        drawn = (at for at, data in terminal.chunks if _CURVE.search(data.decode(errors="ignore")))
        first.append(next(drawn) - terminal.began)
    report("the first chart", first, "s")
    report("all of it", whole, "s")
    report("all of it: CPU time", cpu, "s")
    report("memory", memory, "MB", 0)


def _write(folder: Path) -> None:
    folder.mkdir()
    began = time.time() - _STEPS
    with (folder / "events.out.tfevents.1").open("wb") as file:
        for step, noise in enumerate(np.random.default_rng(0).random(_STEPS).tolist(), 1):
            for tag in _TAGS:
                event = Event(wall_time=began + step, step=step)
                event.summary.value.add(tag=tag, simple_value=(1 + noise) / step**0.3)
                file.write(framed(event.SerializeToString()))
