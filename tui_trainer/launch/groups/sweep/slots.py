"""Processes that have imported torch once, and fork a child for each piece of work.

They compute nothing themselves, since a child can use neither its parent's CUDA nor its OpenMP threads.
"""

import contextlib
import gc
import importlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tui_trainer.errors import Refusal
from tui_trainer.launch.failures import explain
from tui_trainer.launch.process.capture import point_at_nothing
from tui_trainer.launch.process.exiting import run_exit_handlers
from tui_trainer.run import linux, signals
from tui_trainer.run.commands import Command

# It runs in the child, with the signals of `TO_THE_RUN` blocked. Commands arrive on the connection.
Work = Callable[[Any, Connection], object]


class Exited(NamedTuple):
    code: int  # negative for a signal
    result: Any  # what the work returned; an `Ending` if it raised; None if it did not get that far


class Slot:
    """Does one piece of work at a time."""

    def __init__(self, line: Connection) -> None:
        self.line = line
        self._result: Any = None

    def send(self, message: object) -> None:
        """The argument for the next piece of work, or a `Command` for the one under way."""
        with contextlib.suppress(OSError):  # `poll` tells
            self.line.send(message)

    def poll(self, seconds: float | None = 0.0) -> Exited | None:
        """The outcome, once the child has gone and its memory is free."""
        try:
            while self.line.poll(seconds):
                if isinstance(message := self.line.recv(), Exited):
                    result, self._result = self._result, None
                    return message._replace(result=result)
                self._result = message
        except (EOFError, OSError):
            raise Refusal("the process that starts the trials has gone; was memory short?") from None
        return None


def open_slots(count: int, work: Work, modules: Sequence[str]) -> list[Slot]:
    """Call it on the main thread, before any other is started. The slots end with this process."""
    ours, theirs = zip(*(Pipe() for _ in range(count)), strict=True)

    def serve(index: int) -> None:
        for line in (*ours, *theirs[:index], *theirs[index + 1 :]):
            line.close()
        _serve(theirs[index], work)

    def start() -> None:
        point_at_nothing(0, 1, 2)
        # Should an import ask whether there is a GPU, this keeps torch from starting CUDA to find out.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        for module in modules:
            with contextlib.suppress(Exception):  # the work meets the same error, and reports it
                importlib.import_module(module)
        gc.freeze()  # or each child's collector would copy every page
        for index in range(1, count):
            _fork(partial(serve, index))
        serve(0)

    with signals.blocked(signals.TO_THE_RUN):  # those to a whole job are for the sweep and its trials
        _fork(start)
    for line in theirs:
        line.close()
    return [Slot(line) for line in ours]


def _serve(line: Connection, work: Work) -> None:
    def do(argument: object) -> None:
        try:
            result = work(argument, line)
        except BaseException as error:
            result = explain(error)[0]
        line.send(result)
        run_exit_handlers()

    while True:
        if not isinstance(message := line.recv(), Command):  # which came too late for its trial
            child = _fork(partial(do, message))
            line.send(Exited(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), None))


def _fork(body: Callable[[], None]) -> int:
    parent = os.getpid()
    if child := os.fork():
        return child
    try:
        linux.die_with_parent(True, parent)
        body()
        os._exit(0)
    finally:
        os._exit(1)
