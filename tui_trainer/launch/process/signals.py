"""Turns signals into commands. A handler does no more than that."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from typing import Self

from tui_trainer.errors import Refusal
from tui_trainer.run import signals
from tui_trainer.run.commands import Command

_PATIENCE_SECONDS = 5.0


class SignalHandler:
    """A context. Off the main thread, where Python allows no handlers, it does nothing."""

    def __init__(self, *, restore: bool = True) -> None:
        """A process that ends with the run does not `restore`, lest a late signal change its exit code."""
        self.end_with_process = not restore
        self.send: Callable[[Command], None] | None = None
        self.leave: str | None = None  # the first signal that asked the process to end
        self.force = False  # a Ctrl+C long after that: the step seems to hang
        self.hung_up = False
        self._asked = 0.0
        self.pass_on: Callable[[int], None] | None = None
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._undo.callback(signals.handle(signals.TO_THE_RUN, self._handle))
            self._undo.callback(signals.handle(signals.TO_THE_DASHBOARD, None))
        return self

    def __exit__(self, *_: object) -> None:
        if not self.end_with_process:
            self._undo.close()

    def pass_to(self, script: Callable[[int], None]) -> None:
        """A watched script gets the signals themselves, but for the hang-up."""
        self.pass_on = script
        self._undo.callback(signals.handle(signals.TO_A_SCRIPT, self._handle))

    def stop_together(self) -> None:
        """Ctrl+Z stops the watched script too."""

        def stop(*_: object) -> None:
            assert self.pass_on is not None
            self.pass_on(signal.SIGSTOP)
            signal.raise_signal(signal.SIGSTOP)
            self.pass_on(signal.SIGCONT)

        self._undo.callback(signals.handle([signal.SIGTSTP], stop))

    def _handle(self, number: int, _: object) -> None:
        name = signal.Signals(number).name
        if number == signal.SIGHUP:
            self.hung_up = True
        elif self.pass_on is not None:
            self.pass_on(number)
            self.leave = self.leave or (name if number in (signal.SIGINT, signal.SIGTERM) else None)
        elif number == signal.SIGUSR1:
            self._send(Command("save", source=name))
        elif self.leave is None:
            self._send(Command("quit", source=name))
            self.leave, self._asked = name, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._asked >= _PATIENCE_SECONDS:
            self.force = True  # never SIGTERM: SLURM sends it twice, and the save must go on

    def _send(self, command: Command) -> None:
        if self.send is not None:
            with contextlib.suppress(Refusal):
                self.send(command)
