"""A folder of a thousand runs."""

import resource
import shutil
import subprocess
import time
from pathlib import Path

from benchmarks.figures import report
from benchmarks.terminal import COMMAND, Terminal
from tui_trainer.run.folder import RunFolder

_RUNS = 1000
_IDLE_SECONDS = 10


def listing(rounds: int) -> None:
    """`ls` and the start screen with 1,000 runs of one name, which differ in two keys."""
    _write()
    for words in (["ls"], ["ls", "--sort", "best", "--where", "state=finished"]):
        seconds, cpu = zip(*(_timed(words) for _ in range(rounds)), strict=True)
        report(" ".join(words), seconds, "s")
        report("its CPU time", cpu, "s")
    first, listed, used, idle = [], [], [], []
    for _ in range(rounds):
        with Terminal() as terminal:
            first.append(terminal.time_of("handwritten") - terminal.began)
            listed.append(terminal.time_of(f"{_RUNS:,} runs") - terminal.began)
            worker = terminal.worker()
            used.append(sum(worker.cpu_times()[:2] + worker.parent().cpu_times()[:2]))
            time.sleep(3)
            worker.cpu_percent()
            time.sleep(_IDLE_SECONDS)
            idle.append(worker.cpu_percent())
    report("the start screen's first frame", first, "s")
    report("the frame that lists them all", listed, "s")
    report("its CPU time", used, "s")
    report("idle, share of a core", idle, "%", 1)


def _timed(words: list[str]) -> tuple[float, float]:
    began, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([COMMAND, *words], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _write() -> None:
    """Copies of a real run, without its weights."""
    subprocess.run([COMMAND, "demo", "train.epochs=3"], stdout=subprocess.DEVNULL, check=True)
    real = RunFolder(Path("runs/demo/001"))
    identity = real.read_identity()
    for number in range(2, _RUNS + 1):
        copy = RunFolder(real.path.with_name(f"{number:03d}"))
        shutil.copytree(real.path, copy.path, ignore=shutil.ignore_patterns("*.pt"))
        identity.config |= {"seed": number, "optimizer.lr": number / 1e5}
        copy.write_identity(identity)
