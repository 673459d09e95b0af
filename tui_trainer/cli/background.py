"""Gives the shell back while a run goes on: at once for `--detach`, or later for the `d` key."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tui_trainer.launch.capture import keep_copy, point_at_nothing
from tui_trainer.launch.launch import Launch
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.parenting import die_with_parent

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT)
_LONGEST_START_SECONDS = 20.0


def start(train: Callable[[Callable[[Launch], None]], int]) -> RunFolder | int:
    """Runs `train` in a session of its own, and returns its folder once the launch is accepted.

    Until then its complaints are ours, so a wrong config still gives its message and its exit code.
    In the child it returns the exit code of the whole run.
    """
    news, news_in = os.pipe()
    said, said_in = os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        os.dup2(said_in, 1)
        os.dup2(said_in, 2)
        point_at_nothing(0, news, said, said_in)
        return _train_alone(train, news_in)
    os.close(news_in)
    os.close(said_in)
    early_output = bytearray()
    while news not in select.select([news, said], [], [])[0]:
        early_output += os.read(said, 1 << 16)
    if path := os.read(news, 1 << 16):
        return RunFolder(Path(os.fsdecode(path)))
    while more := os.read(said, 1 << 16):
        early_output += more
    code = _exit_code(child)
    stream = sys.stderr if code else sys.stdout
    stream.buffer.write(early_output)
    return code


def _train_alone(train: Callable[[Callable[[Launch], None]], int], news: int) -> int:
    """Once the parent has gone, nobody reads what this prints; `train.log` has it all."""
    untold = [keep_copy(news)]
    os.close(news)
    deadline = time.monotonic() + _LONGEST_START_SECONDS

    def tell(launch: Launch) -> None:
        has_begun = launch.accepted and launch.error is None
        if untold and (has_begun or time.monotonic() > deadline):
            with contextlib.suppress(OSError):
                os.write(untold.pop(), os.fsencode(launch.folder.path))

    return train(tell)


class Tether:
    """This process is a fork, and the shell waits for its parent, which only passes on signals."""

    def __init__(self) -> None:
        """Returns in the child alone. Call it before any thread is started."""
        reader, writer = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        if child := os.fork():
            os.close(writer)
            _wait_for(child, reader, mask)
        die_with_parent(True)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._writer = keep_copy(writer)
        os.close(reader)
        os.close(writer)

    def cut(self) -> None:
        """The parent exits with 0, and this process goes on alone."""
        die_with_parent(False)
        with contextlib.suppress(OSError):
            os.setsid()
        with contextlib.suppress(OSError):
            os.write(self._writer, b".")


def _wait_for(child: int, detached: int, mask: set[int | signal.Signals]) -> NoReturn:
    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if os.read(detached, 1):
        os._exit(0)
    os._exit(_exit_code(child))


def _exit_code(child: int) -> int:
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code
