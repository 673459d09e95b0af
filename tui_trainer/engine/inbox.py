"""Commands that have reached the run, in one order that all ranks agree on."""

import contextlib
import queue
import time
from collections import deque
from typing import TypeVar

from tui_trainer.engine.ranks import Ranks
from tui_trainer.run.commands import Command
from tui_trainer.run.reporter import Reporter

T = TypeVar("T")


class Interrupted(Exception):
    """An evaluation gave way to a `quit`, which is still in the inbox."""


class Inbox:
    def __init__(self, reporter: Reporter, ranks: Ranks, launched: float) -> None:
        self.pending: deque[Command] = deque()
        self._arrivals = reporter.commands
        self._ranks = ranks
        self._launched = launched  # by `time.monotonic`
        self._deadline: float | None = None

    def quit_after(self, minutes: float | None) -> None:
        self._deadline = None if minutes is None or not self._ranks.leads else self._launched + 60 * minutes

    def exchange(self, value: T) -> list[T]:
        """Gather a value from all ranks. Their commands travel with it, at no further cost."""
        if self._ranks.size == 1:
            return [value]
        gathered = self._ranks.gather((value, self._arrived()))
        self.pending.extend(command for _, commands in gathered for command in commands)
        return [value for value, _ in gathered]

    def refresh(self) -> None:
        """A process on its own has no one to agree with, and looks at every chance."""
        if self._ranks.size == 1 and (self._deadline is not None or not self._arrivals.empty()):
            self.pending.extend(self._arrived())

    def wait(self, seconds: float) -> None:
        """All ranks keep meeting, so that a long pause trips no time-out."""
        if self._ranks.size == 1:
            with contextlib.suppress(queue.Empty):
                self.pending.append(self._arrivals.get(timeout=seconds))
        else:
            time.sleep(seconds)
        self.exchange(None)
        self.refresh()

    def give_way_to_quit(self) -> None:
        self.exchange(None)
        self.refresh()
        if any(command.action == "quit" for command in self.pending):
            raise Interrupted

    def leftovers(self) -> list[Command]:
        self._deadline = None
        return [*self.pending, *self._arrived()]

    def _arrived(self) -> list[Command]:
        commands = [self._arrivals.get() for _ in range(self._arrivals.qsize())]
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self._deadline = None
            commands.append(Command("quit", source="quit_after_minutes"))
        return commands
