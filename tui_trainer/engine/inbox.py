"""Commands that have reached the run, in one order that all ranks agree on."""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command
from tui_trainer.run.write.reporter import Reporter

T = TypeVar("T")


class Interrupted(Exception):
    """An evaluation gave way to a `quit`, which is still in the inbox."""


class Inbox:
    def __init__(self, reporter: Reporter, ranks: Ranks, launched: float) -> None:
        self.pending: deque[Command] = deque()
        self._reporter, self._arrivals = reporter, reporter.commands
        self._ranks = ranks
        self._launched = launched  # by `time.monotonic`
        self._deadline: float | None = None
        self._done_alike: list[str] = []

    def post(self, command: Command) -> None:
        """From a callback. It may have decided on one rank alone, so with several it waits its turn."""
        if self._ranks.size == 1:
            self.pending.append(command)
        else:
            self._arrivals.put(command)

    def expect_of_all(self, command: Command) -> None:
        """A callback has carried this out itself. The next exchange checks that it did so on every rank."""
        if self._ranks.size > 1:
            self._done_alike.append(str(command))

    def quit_after(self, minutes: float | None) -> None:
        self._deadline = None if minutes is None or not self._ranks.leads else self._launched + 60 * minutes

    def exchange(self, value: T) -> list[T]:
        """Gather a value from all ranks. Their commands travel with it, at no further cost."""
        if self._ranks.size == 1:
            return [value]
        done, self._done_alike = self._done_alike, []
        values, arrived, deeds = zip(*self._ranks.gather((value, self._arrived(), done)), strict=True)
        for rank, theirs in enumerate(deeds):
            if theirs != deeds[0]:
                first, other = (", ".join(sent) or "nothing" for sent in (deeds[0], theirs))
                raise Refusal(
                    f"a callback sent {first} on rank 0 but {other} on rank {rank}; it must change the rate "
                    "alike on all ranks, so let it decide on figures from run.gather"
                )
        self.pending.extend(_merged(arrived))
        return list(values)

    def end_if_abandoned(self) -> None:
        """An engine that was given up may come back to life, in a program that has gone on without it."""
        if self._reporter.is_over:
            raise Refusal("the launch was abandoned")

    def refresh(self) -> None:
        """A process on its own has no one to agree with, and looks at every chance."""
        self.end_if_abandoned()
        self._reporter.beats += 1  # each chance is progress, for the watchdog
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


def _merged(by_rank: Sequence[list[Command]]) -> Iterator[Command]:
    """A signal or a callback that asks the same of several ranks asks it once."""
    earlier: set[tuple[str, str]] = set()
    for commands in by_rank:
        yield from (command for command in commands if (str(command), command.source) not in earlier)
        earlier |= {(str(command), command.source) for command in commands}
