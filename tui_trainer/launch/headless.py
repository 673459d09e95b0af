"""Trains without a dashboard, and prints plain lines: to the process's output, or into a notebook's cell."""

import contextlib
import queue
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from tui_trainer.launch.groups.group import start_runner
from tui_trainer.launch.process.capture import OutputCapture, point_at_nothing
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.resolve.claim import Claim
from tui_trainer.launch.runner import Runner
from tui_trainer.run import text
from tui_trainer.run.events import Event
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.write.writer import Listener
from tui_trainer.sinks.console import Console

_QUIET_SECONDS = 30.0  # after which a cell gets a line of progress


def run_headless(
    claim: Claim,
    signals: SignalHandler,
    while_training: Callable[[RunFolder], None] = lambda _: None,
    start: Callable[[Claim, Sequence[Listener]], Runner] = start_runner,
) -> Runner:
    """Returns when the launch is over. `while_training` is called again and again once it is accepted."""
    capture = OutputCapture()
    console = Console(capture.out, capture.err)
    capture.on_bytes = lambda data, is_error: console.pass_on(data, error=is_error)

    def watch() -> None:
        if runner.accepted and runner.error is None:
            while_training(runner.folder)

    def show() -> None:
        console.show_progress(runner.status())
        watch()

    try:
        with capture:
            runner = start(claim, [console.write_events])
            runner.connect(signals, capture)
            runner.supervise(signals, show)
            watch()
    finally:
        if not console.close() and signals.end_with_process:
            point_at_nothing(1, 2)  # the summary would wait for the stalled reader, and the process with it
        capture.release()
    return runner


def run_in_notebook(claim: Claim, signals: SignalHandler) -> Runner:
    """For a `sys.stdout` that is not descriptor 1. This thread prints: a kernel picks the cell by it."""
    out, err = sys.stdout, sys.stderr
    news: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
    printed: queue.SimpleQueue[str] = queue.SimpleQueue()
    last_line, narrator = time.monotonic(), text.Narrator()

    def pass_on() -> None:
        nonlocal last_line
        while not printed.empty():
            runner.write_output(printed.get())
        while not news.empty():
            for level, words in filter(None, map(narrator.describe, news.get())):
                line = text.printable(words if level == "info" else f"{level}: {words}")
                print(line, file=out if level == "info" else err, flush=True)
                last_line = time.monotonic()
        if time.monotonic() - last_line >= _QUIET_SECONDS:
            status, last_line = runner.status(), time.monotonic()
            left = "" if status.seconds_left is None else f"  {text.duration(status.seconds_left)} left"
            loss = text.number(status.metrics.get("train/loss"))
            print(status.activity or f"step {status.step}  loss {loss}{left}", file=out, flush=True)

    tees: list[Any] = [_Tee(stream, printed.put) for stream in (out, err)]
    with contextlib.redirect_stdout(tees[0]), contextlib.redirect_stderr(tees[1]):
        runner = start_runner(claim, [news.put])
        runner.connect(signals)
        runner.supervise(signals, pass_on)
    pass_on()
    return runner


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
