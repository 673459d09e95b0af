"""The installed command in a pseudo-terminal. Output is only recorded, and read as a screen afterwards."""

import contextlib
import fcntl
import itertools
import os
import re
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import pyte
import yaml

from benchmarks import jobs
from benchmarks.contenders import SETTINGS
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.status import read_snapshot

COMMAND = str(Path(sys.executable).with_name("tui-trainer"))
COLUMNS, ROWS = 120, 40
_UNKNOWN_TO_PYTE = re.compile(rb"\x1b\[[<>=][0-9;]*[a-z]|\x1b\[\?[0-9]+\$p")


class Terminal:
    def __init__(self, *words: object) -> None:
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.chunks: list[tuple[float, bytes]] = []
        self.began = time.monotonic()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", COMMAND, *map(str, words)],
            env=os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LC_ALL": "C.UTF-8"},
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        os.close(slave)
        threading.Thread(target=self._record, daemon=True).start()

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        os.close(self._master)

    def press(self, key: str) -> float:
        pressed = time.monotonic()
        os.write(self._master, key.encode())
        return pressed

    def time_of(self, text: str, after: float = 0.0) -> float:
        """Waits until this text is sent, perhaps in two chunks."""

        def arrival() -> float | None:
            since = [(after, b""), *(chunk for chunk in self.chunks if chunk[0] > after)]
            pairs = itertools.pairwise(since)
            return next((at for (_, before), (at, data) in pairs if text.encode() in before + data), None)

        return float(until(arrival))

    def bytes_per_second(self, start: float, end: float) -> float:
        return sum(len(data) for at, data in self.chunks if start <= at < end) / (end - start)

    def frames(self) -> Iterator[tuple[float, list[str]]]:
        screen = pyte.Screen(COLUMNS, ROWS)
        stream = pyte.ByteStream(screen)
        for at, data in list(self.chunks):
            stream.feed(_UNKNOWN_TO_PYTE.sub(b"", data))
            yield at, screen.display

    def worker(self) -> psutil.Process:
        """The process that draws. The one that we started only waits for it."""
        return psutil.Process(self.process.pid).children()[0]

    def _record(self) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(self._master, 1 << 20):
                self.chunks.append((time.monotonic(), data))


def until(condition: Callable[[], Any], seconds: float = 300) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return value


def write_job(name: str, model: str = "small_net", **arguments: object) -> str:
    """The small job without an end, as a file."""
    config = {
        "data": {"train": {"_target_": "FashionMNIST", "split": "train"}, "batch_size": jobs.BATCH_SIZE},
        "model": {"_target_": f"{jobs.__file__}:{model}", **arguments},
        "train": {"epochs": 1000},
    }
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config | SETTINGS))
    return f"{name}.yaml"


@contextlib.contextmanager
def headless(*words: str, run_dir: str) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen([COMMAND, *words, "--run-dir", run_dir], stdout=subprocess.DEVNULL)
    try:
        wait_until_training(run_dir)
        yield process
    finally:
        process.terminate()
        process.wait()


def wait_until_training(run_dir: str) -> None:
    until(lambda: (status := read_snapshot(RunFolder(Path(run_dir)))) and status.step)
