"""Runs of millions of steps."""

import re
import statistics
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import dashboard, jobs
from benchmarks.figures import percentile_95, report
from benchmarks.terminal import Terminal, headless, write_job
from tui_trainer.launch.summarizer import Summarizer
from tui_trainer.run import events
from tui_trainer.run.files import FileLock
from tui_trainer.run.folder import FORMAT, Identity, RunFolder
from tui_trainer.run.outcome import finished
from tui_trainer.run.read.reader import FolderLink
from tui_trainer.run.write.writer import RunWriter

_BLOCK, _EPOCH = 25, 1000  # the journal's blocks at 100 steps a second
_PASSES = 200
_LAST_WORDS = "all has been read"


def attaching(rounds: int) -> None:
    """`attach` to an ended run with four values a step, until its whole history is read."""
    for steps in (1_000_000, 10_000_000):
        folder = _made_up_run(steps)
        seconds, memory, delays = [], [], []
        for _ in range(max(1, rounds // 3)):
            with Terminal("attach", folder.path) as terminal:
                seconds.append(terminal.time_of(_LAST_WORDS) - terminal.began)
                delays += dashboard.key_delays(terminal, 20, dashboard.VIEW_KEYS)
                status = Path(f"/proc/{terminal.worker().pid}/status").read_text()
                memory += [int(kilobytes) / 1000 for kilobytes in re.findall(r"VmHWM:\s+(\d+)", status)]
        report(f"{steps:,} steps: time", seconds, "s")
        report(f"{steps:,} steps: peak memory", memory, "MB", 0)
        report(f"{steps:,} steps: another view, 95th percentile", 1000 * percentile_95(delays), "ms", 0)


def a_million_steps(rounds: int) -> None:
    """A linear model on the digits for a million steps, on one thread: its last tenth against its second."""
    job = write_job("long", "tiny_net")
    overrides = ["data.train={_target_: Digits, split: train}", "speed.threads=1", "train.epochs=null"]
    samples = []
    torch.set_num_threads(1)
    with headless(job, *overrides, "train={steps: 1000000, steps_per_epoch: 1000}", run_dir="run") as process:
        link, engine = FolderLink(RunFolder(Path("run"))), psutil.Process(process.pid)
        while (status := link.status()).state == "running":
            samples.append(
                (status.step, sum(engine.cpu_times()[:2]), engine.memory_info().rss / 1e6, _yardstick())
            )
            time.sleep(1)
    for label, first in (("second", 100_000), ("last", 900_000)):
        steps, seconds, memory, marks = zip(
            *(one for one in samples if 0 <= one[0] - first < 100_000), strict=True
        )
        cost = (seconds[-1] - seconds[0]) / (steps[-1] - steps[0])
        report(f"the {label} tenth: CPU time a step", 1e6 * cost, "µs", 0)
        report(f"the {label} tenth: the same in yardsticks", cost / statistics.mean(marks))
        report(f"the {label} tenth: memory", statistics.median(memory), "MB", 0)


def _yardstick() -> float:
    """The CPU time of a fixed forward and backward pass, by which the machine's drift is taken out."""
    model, images, began = jobs.tiny_net(), torch.ones(jobs.BATCH_SIZE, 64), time.thread_time()
    for _ in range(_PASSES):
        model(images).sum().backward()
    return (time.thread_time() - began) / _PASSES


def _made_up_run(steps: int) -> RunFolder:
    folder, noise = RunFolder(Path(f"run-{steps}").absolute()), np.random.default_rng(0)
    folder.path.mkdir()
    folder.write_identity(Identity.new("long"))
    (lock := FileLock(folder.lock_file)).acquire(0)
    recorder = RunWriter(folder, lock, "long")
    recorder.start()
    recorder.open_journal()
    launch = {
        "launch": "0",
        "config": {},
        "config_text": "",
        "command": [],
        "host": "",
        "pid": 0,
        "versions": {},
    }
    recorder.emit(events.Launched(format=FORMAT, **launch))
    recorder.open_segment(events.Segment(cause="start", parent=None, inherited=0, epoch=0))
    for epoch in range(1, steps // _EPOCH + 1):
        level = 2 / epoch**0.3
        for place, jitter in enumerate(noise.random(_EPOCH).tolist(), 1):
            step, loss = (epoch - 1) * _EPOCH + place, level * (1 + jitter)
            values = {"train/loss": loss, "train/accuracy": int(64 - 16 * loss) / 64, "lr": 1e-3}
            recorder.log_step(step, epoch, 64, step / 100, values | {"grad_norm": jitter})
            if step % _BLOCK == 0:
                recorder.mark()
        recorder.emit(events.EpochEnded(epoch=epoch, values={"train/loss": level}, seconds=step / 100))
    recorder.say(_LAST_WORDS)
    recorder.end(finished("limit", "made up"))
    Summarizer(folder).close(seconds=600)  # as a launch does, which has the time to keep up
    recorder.folder.release()
    return folder
