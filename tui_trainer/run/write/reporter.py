"""The engine's end of a run: events go out, commands come in."""

import queue
from collections.abc import Mapping

from tui_trainer.run.commands import Command
from tui_trainer.run.events import Alert, Answered, Event, Level, Message, Segment


class Reporter:
    """Keeps nothing, as suits a rank that does not write the run folder. `RunWriter` keeps everything.

    Any thread may call these methods, and only `sync` and `open_segment` wait for the disk.
    """

    def __init__(self) -> None:
        self.commands: queue.SimpleQueue[Command] = queue.SimpleQueue()  # safe in a signal handler
        self.next_lr: float | None = None
        self.activity = ""

    def emit(self, event: Event, step: int | None = None) -> None:
        """`step` is for news of an earlier step than the current one."""

    def log_step(
        self, step: int, epoch: int, samples: int, seconds: float, values: Mapping[str, float]
    ) -> None:
        """Takes over `values`."""

    def open_segment(self, segment: Segment) -> None:
        """Go on from `segment.step`, leaving behind whatever came after it."""

    def mark(self) -> tuple[int, int]:
        """The current segment and its newest event."""
        return 0, 0

    def sync(self) -> None:
        """Make all events so far survive a power cut. Raises OSError."""

    def say(self, text: str, level: Level = "info") -> None:
        self.emit(Message(text=text, level=level))

    def alert(self, key: str, text: str | None) -> None:
        self.emit(Alert(key=key, text=text))

    def answer(self, command: Command, text: str, *, ok: bool = True, step: int | None = None) -> None:
        self.emit(
            Answered(id=command.id, command=str(command), source=command.source, ok=ok, text=text), step
        )
