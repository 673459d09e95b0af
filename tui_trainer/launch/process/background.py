"""Gives the shell back while a run goes on: at once for `--detach`, or later for the `d` key."""

import contextlib
import os
import select
import signal
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from tui_trainer.launch.process.capture import keep_copy, point_at_nothing
from tui_trainer.run import linux, signals
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.nonblocking import write_unless_stalled

_FORWARDED = (*signals.TO_THE_RUN, *signals.TO_A_SCRIPT)

tethers: list[int] = []  # the shell comes back once all processes that have this descriptor are gone

# It is given a function to call once training has begun, and returns the exit code.
Train = Callable[[Callable[[RunFolder], None]], int]


def start(train: Train) -> RunFolder | int:
    """Runs `train` in a session of its own, and returns its folder once the launch is accepted.

    Until then its complaints are ours, so a wrong config still gives its message and its exit code.
    In the child it returns the exit code of the whole run.
    """
    (news, news_in), (out, out_in), (err, err_in) = os.pipe(), os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        os.dup2(out_in, 1)
        os.dup2(err_in, 2)
        point_at_nothing(0, news, out, out_in, err, err_in)
        return _train_alone(train, news_in)
    for descriptor in (news_in, out_in, err_in):
        os.close(descriptor)
    if os.isatty(2):
        write_unless_stalled(2, b"starting in the background; until training has begun, Ctrl+C cancels it\n")
    stop_forwarding = _forward((signal.SIGINT, signal.SIGTERM), child)
    try:
        path, printed = _listen(news, out, err)
        if path:
            return RunFolder(Path(os.fsdecode(path)))
        code = _exit_code(child)
    finally:
        stop_forwarding()
        for descriptor in (news, out, err):  # from here on the child's writes fail, and never wait
            os.close(descriptor)
    write_unless_stalled(2 if code else 1, printed)
    return code


def _listen(news: int, out: int, err: int) -> tuple[bytes, bytes]:
    """The folder's path, or else all that was printed. Warnings and errors are passed on as they come."""
    printed, still_open = b"", {news, out, err}
    while still_open:
        ready = select.select(still_open, [], [])[0]
        descriptor = next(candidate for candidate in (err, out, news) if candidate in ready)
        if not (data := os.read(descriptor, 1 << 16)):
            still_open.remove(descriptor)
        elif descriptor == news:
            return data, printed
        elif descriptor == out:
            printed += data
        else:
            write_unless_stalled(2, data)
    return b"", printed


def _train_alone(train: Train, news: int) -> int:
    """Once the parent has gone, nobody reads what this prints; `train.log` has it all."""
    untold = [keep_copy(news)]
    os.close(news)

    def tell(folder: RunFolder) -> None:
        if untold:
            with contextlib.suppress(OSError):
                os.write(untold.pop(), os.fsencode(folder.path))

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
        linux.die_with_parent(True)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._writer = keep_copy(writer)
        tethers.append(self._writer)
        os.close(reader)
        os.close(writer)

    def cut(self) -> None:
        """The parent exits with 0, and this process goes on alone."""
        linux.die_with_parent(False)
        with contextlib.suppress(OSError):
            os.setsid()
        with contextlib.suppress(OSError):
            os.write(self._writer, b".")


def _forward(numbers: Iterable[int], child: int) -> Callable[[], None]:
    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    return signals.handle(numbers, forward)


def _wait_for(child: int, detached: int, mask: set[int | signal.Signals]) -> NoReturn:
    _forward(_FORWARDED, child)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if os.read(detached, 1):
        os._exit(0)
    os._exit(_exit_code(child))


def _exit_code(child: int) -> int:
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code
