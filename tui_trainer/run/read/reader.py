"""What the dashboard, `status` and `export` need of a run, wherever its numbers are kept."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from tui_trainer.run.events import Event
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.status import Status


class EventStream(Protocol):
    """A run's events in order. More may come after it has caught up."""

    offset: int  # how far it has come, in about bytes

    def read(self, max_bytes: int = ...) -> list[Event]:
        """The next events. Empty once it has caught up."""

    def __iter__(self) -> Iterator[Event]: ...


class RunReader(Protocol):
    @property
    def folder(self) -> RunFolder: ...

    def status(self) -> Status: ...

    def events(self, kinds: Iterable[type[Event]] | None = None, offset: int = 0) -> EventStream:
        """Of these kinds only, from where another stream's `offset` once stood."""
