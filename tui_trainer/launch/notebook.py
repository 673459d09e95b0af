"""Sees a launch through where `sys.stdout` is not descriptor 1, as in a notebook."""

import contextlib
import queue
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from tui_trainer.launch.headless import pass_signals_to, see_through
from tui_trainer.launch.launch import Launch
from tui_trainer.launch.process.signals import Signals
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.run import text
from tui_trainer.run.events import Event
from tui_trainer.run.text import describe

_QUIET_SECONDS = 30.0  # after which the cell gets a line of progress


class _Tee:
    """A stream that also hands its whole lines to `on_lines`."""

    def __init__(self, stream: TextIO, on_lines: Callable[[str], None]) -> None:
        self._stream, self._on_lines = stream, on_lines
        self._unfinished = ""

    def write(self, words: str) -> int:
        *lines, rest = (self._unfinished + words).split("\n")
        self._unfinished = rest.rpartition("\r")[2]  # a progress bar redraws its line
        if lines:
            self._on_lines("".join(line.rstrip("\r").rpartition("\r")[2] + "\n" for line in lines))
        return self._stream.write(words)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def run_in_notebook(claim: Claim, signals: Signals) -> Launch:
    """The calling thread does the printing, since a kernel picks the cell by the thread."""
    out, err = sys.stdout, sys.stderr
    news: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
    printed: queue.SimpleQueue[str] = queue.SimpleQueue()
    last_line = time.monotonic()

    def pass_on(launch: Launch) -> None:
        nonlocal last_line
        while not printed.empty():
            launch.write_output(printed.get())
        while not news.empty():
            for level, words in filter(None, map(describe, news.get())):
                line = text.printable(words if level == "info" else f"{level}: {words}")
                print(line, file=out if level == "info" else err, flush=True)
                last_line = time.monotonic()
        if time.monotonic() - last_line >= _QUIET_SECONDS:
            status, last_line = launch.status(), time.monotonic()
            left = "" if status.seconds_left is None else f"  {text.duration(status.seconds_left)} left"
            loss = text.number(status.metrics.get("train/loss"))
            print(status.activity or f"step {status.step}  loss {loss}{left}", file=out, flush=True)

    tees: list[Any] = [_Tee(stream, printed.put) for stream in (out, err)]
    with contextlib.redirect_stdout(tees[0]), contextlib.redirect_stderr(tees[1]):
        launch = Launch(claim, (news.put,))
        pass_signals_to(launch, signals)
        see_through(launch, signals, pass_on)
    pass_on(launch)
    return launch
