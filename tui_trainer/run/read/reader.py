"""What the dashboard and the commands need of a run wherever it is kept, and how our folders provide it."""

import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command, post, withdraw
from tui_trainer.run.events import Event, Segment
from tui_trainer.run.files import is_locked
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, Lineage, read_events, require_readable
from tui_trainer.run.status import LINE_EVENTS, Status, read_snapshot
from tui_trainer.run.tracking import tracked
from tui_trainer.run.vitals import Vitals

HEARTBEAT_SECONDS = 0.5
_LOST_AFTER_SECONDS = 5.0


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


@runtime_checkable
class Link(RunReader, Protocol):
    """A run that can also be steered. A command's answer appears in `status().answers`, under its id."""

    attached: bool  # whether the run trains in another process, and so goes on when this one ends
    read_only: bool

    def send(self, command: Command) -> None:
        """Returns at once. Raises `Refusal` if the command cannot be delivered."""


class FolderReader:
    """The `RunReader` of our own run folders. Asked again and again, it notices when a heartbeat stops."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.certain = False  # False while a remote run has neither beaten nor been silent for long
        self._beat: tuple[str, int, int] | None = None
        self._beat_seen = time.monotonic()
        self._has_beaten = False
        self._rebuilt: Status | None = None

    def status(self) -> Status:
        status = self._read()
        if not status.live:
            self.certain = True
            return status
        vitals = Vitals.of(self.folder, status)
        note = vitals.note()
        alive = self._alive(status, note.beat if note else 0)
        self.certain = alive is not None
        if alive is False:
            again = self._read()  # it may have ended properly between our two looks
            if (again.launch, again.heartbeat) != (status.launch, status.heartbeat):
                return self.status()
            vitals.tell_of_death(status)
            status.activity = ""
            status.forget_pace()
        else:
            vitals.tell_of_stall(status, note)
        return status

    def events(self, kinds: Iterable[type[Event]] | None = None, offset: int = 0) -> JournalReader:
        return JournalReader(self.folder, kinds, offset)

    def _read(self) -> Status:
        if (snapshot := read_snapshot(self.folder)) is not None:
            return snapshot
        self._rebuilt = self._rebuilt or status_from_journal(self.folder)
        return self._rebuilt

    def _alive(self, status: Status, watchdogs_beat: int) -> bool | None:
        """It trusts neither a process id nor another host's clock: only the lock, or else the heartbeat."""
        on_this_host = status.host in ("", socket.gethostname())
        if on_this_host and status.locked and (locked := is_locked(self.folder.lock_file)) is not None:
            return locked
        beat = (status.launch, status.heartbeat, watchdogs_beat)
        if beat != self._beat:
            self._has_beaten = self._beat is not None
            self._beat, self._beat_seen = beat, time.monotonic()
        if time.monotonic() - self._beat_seen > _LOST_AFTER_SECONDS:
            return False
        return True if self._has_beaten else None


class FolderLink(FolderReader):
    """A link to a run in another process, perhaps on another host, or to one that has ended."""

    attached = True

    def __init__(self, folder: RunFolder, *, read_only: bool = False) -> None:
        require_readable(folder)
        super().__init__(tracked(folder))
        self.read_only = read_only
        self._letters: dict[str, str] = {}

    def send(self, command: Command) -> None:
        if self.read_only:
            raise Refusal("this dashboard is read-only")
        status = self.status()
        if not status.live:
            raise Refusal(f"{self.folder} is not training: its state is {status.state}")
        self._letters[command.id] = post(self.folder, status.launch, command).name

    def withdraw(self, command: Command) -> bool:
        """True if the run had not taken the command, and now never will."""
        return withdraw(self.folder.path / self._letters.pop(command.id))


def read_statuses(folders: Sequence[RunFolder]) -> list[Status]:
    readers = [FolderReader(folder) for folder in folders]
    return settled_statuses(readers, [reader.status() for reader in readers])


def settled_statuses(readers: Sequence[FolderReader], statuses: list[Status]) -> list[Status]:
    """Waits, for all runs at once, until each remote one has shown whether it lives."""
    while not all(reader.certain for reader in readers):
        time.sleep(0.05)
        statuses = [
            old if reader.certain else reader.status() for reader, old in zip(readers, statuses, strict=True)
        ]
    return statuses


def read_status(folder: RunFolder) -> Status:
    return read_statuses([folder])[0]


def status_from_journal(folder: RunFolder) -> Status:
    """The slow way to a status, for a launch and for a folder without a usable snapshot."""
    status = Status(name=folder.read_identity().name)
    lineage = Lineage(read_events(folder.journal, Segment))
    for event in JournalReader(folder.journal):
        if not isinstance(event, LINE_EVENTS) or lineage.survives(event.segment, event.seq):
            status.apply(event)
    status.lr = status.metrics.get("lr")
    return status
