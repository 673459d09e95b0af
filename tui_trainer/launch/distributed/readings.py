"""Each rank's speed and memory, for the dashboard."""

import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from tui_trainer.run.events import RankReading

if TYPE_CHECKING:
    from tui_trainer.engine.parallel.group import Group

_SECONDS_BETWEEN = 2.0
_READINGS_A_SECOND = 4  # over all ranks, so that a large job does not swell the journal


def take_readings(group: "Group", deliver: Callable[[RankReading], None]) -> Callable[[], None]:
    """On a thread of its own. Returns the function that ends it."""
    over = threading.Event()

    def work() -> None:
        host, process = socket.gethostname(), psutil.Process()
        samples, then = 0, time.monotonic()
        while not over.wait(max(_SECONDS_BETWEEN, group.size / _READINGS_A_SECOND)):
            total, now = group.samples, time.monotonic()
            speed = (total - samples) / (now - then) if total else None
            deliver(RankReading(group.rank, host, speed, process.memory_info().rss, group.gpu_memory()))
            samples, then = total, now

    threading.Thread(target=work, name="readings", daemon=True).start()
    return over.set
