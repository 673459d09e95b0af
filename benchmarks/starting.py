"""How long the commands take to answer."""

import subprocess
import time

from benchmarks.figures import report
from benchmarks.terminal import COMMAND, Terminal, headless, write_job


def commands(rounds: int) -> None:
    """From the start of the process, while another run trains at 100 steps a second."""
    job = write_job("slow", "Slow", in_features=784, out_features=10)
    with headless(job, "speed.threads=1", run_dir="run"):
        for words in (["--help"], ["status", "run"], ["ctl", "run", "lr", "1x"]):
            report(words[0], [_seconds(words) for _ in range(rounds)], "s")
        report("the dashboard's first frame", [_first_frame(job) for _ in range(rounds)], "s")


def _seconds(words: list[str]) -> float:
    began = time.monotonic()
    subprocess.run([COMMAND, *words], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def _first_frame(job: str) -> float:
    with Terminal(job, "--fresh") as terminal:
        return terminal.time_of("Overview") - terminal.began
