"""A run whose folder this process writes, whatever it is that trains."""

import abc
import subprocess
import threading
from collections.abc import Callable, Iterable

from tui_trainer.errors import Refusal
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Event
from tui_trainer.run.journal import JournalReader
from tui_trainer.run.outcome import Ending
from tui_trainer.run.status import Status
from tui_trainer.run.write.writer import RunWriter
from tui_trainer.sinks.base import Sink, SinkThread

_ROUND_SECONDS = 0.1


class LocalRun(abc.ABC):
    """A `Runner` or a `WatchedRun`. It is also the `Link` that a dashboard in this process holds.

    A launch is *accepted* once nothing more can refuse it. One that is refused leaves its folder as it was.
    """

    attached = False
    read_only = False

    def __init__(self, writer: RunWriter) -> None:
        self.writer, self.folder = writer, writer.folder
        self.accepted = False
        self.ending: Ending | None = None
        self.trace: str | None = None  # of an error, where it would help the user
        self._closed = threading.Event()

    @abc.abstractmethod
    def quit_now(self, source: str) -> None:
        """Without waiting for the end of a step."""

    def status(self) -> Status:
        return self.writer.status()

    def events(self, kinds: Iterable[type[Event]] | None = None, offset: int = 0) -> JournalReader:
        return JournalReader(self.folder, kinds, offset)

    def send(self, command: Command) -> None:
        """Safe in a signal handler."""
        if self.ending is not None:
            raise Refusal(f"the run has ended: its state is {self.ending.state}")
        self.writer.commands.put(command)

    def wait(self, seconds: float | None = None) -> bool:
        """True once the launch is over and its folder is complete and unlocked."""
        return self._closed.wait(seconds)

    def supervise(self, signals: SignalHandler, each_round: Callable[[], None] = lambda: None) -> None:
        """Waits for the end, unless a signal comes while there is nothing to save, or insists."""
        while not self.wait(_ROUND_SECONDS):
            if signals.leave is not None and (signals.force or not self.accepted):
                self.quit_now(signals.leave)
            each_round()

    def add_sink(self, name: str, sink: Sink) -> None:
        thread = SinkThread(name, sink, self.writer.alert)
        self.writer.listeners.append(thread.offer)
        self.writer.at_end.callback(thread.close)

    def warn(self, text: str) -> None:
        self.writer.say(text, "warning")


def git_commit() -> str | None:
    """Of the working directory, with `-dirty` for uncommitted changes."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
