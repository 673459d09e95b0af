"""Writes a live run's folder, whatever it is that trains."""

import contextlib
import errno
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import msgspec

from tui_trainer.run import text
from tui_trainer.run.commands import ACTIONS, collect
from tui_trainer.run.events import Answered, Event, Segment, StateChanged
from tui_trainer.run.files import AppendOnlyFile, FileLock
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import encode_events, last_event, open_journal, read_events, surviving_events
from tui_trainer.run.outcome import Ending
from tui_trainer.run.read.history import describe_gaps, gaps_in
from tui_trainer.run.read.reader import HEARTBEAT_SECONDS
from tui_trainer.run.status import LINE_EVENTS, Status, write_status
from tui_trainer.run.text import describe, timestamp
from tui_trainer.run.write.owned import OwnedFolder
from tui_trainer.run.write.reporter import Recorder

Listener = Callable[[list[Event]], None]

_MAIL_SECONDS = 0.05
_JOURNAL_SECONDS = 0.25
_LOG_BACKLOG_BYTES = 1 << 20


class RunWriter(Recorder):
    """On a thread of its own it writes the journal, the status and the log, and fetches commands.

    A launch calls `start`, `open_journal`, `end` and `folder.release`, in this order. Until `open_journal`
    events wait in memory, so that a launch which is refused leaves no trace.
    """

    def __init__(
        self,
        folder: RunFolder,
        lock: FileLock,
        name: str,
        *,
        previous: Status | None = None,
        group: RunFolder | None = None,
        redact: Callable[[str], str] = str,
    ) -> None:
        """`previous` is how the last launch left the run, and `group` the run that it is a member of."""
        super().__init__(_starting(previous or Status(), name, lock), redact, last_event(folder.journal))
        self.folder = OwnedFolder(folder, lock, self, group)
        self._log = self.folder.appending(self.folder.log, limit=_LOG_BACKLOG_BYTES)
        self.listeners: list[Listener] = [self._log_events]  # told once the journal has the events
        self.at_end = contextlib.ExitStack()  # closed when the listeners have been told of the ending
        self._journal: AppendOnlyFile | None = None
        self._held = b""
        self._writing = threading.Lock()
        self._wake = threading.Event()
        self._heartbeat = 0
        self._thread = threading.Thread(target=self._work, name="writer", daemon=True)

    def start(self) -> None:
        self._write_status()
        self._thread.start()

    def open_journal(self) -> None:
        with self._writing:
            self._journal = self._journal or open_journal(self.folder)
        self.flush()

    def emit(self, event: Event, step: int | None = None) -> None:
        super().emit(event, step)
        if isinstance(event, Answered | StateChanged):
            self._wake.set()  # someone is waiting for these

    def open_segment(self, segment: Segment) -> None:
        self.flush()
        line, below = Status(), (segment.parent, segment.inherited)

        def inherited() -> Iterator[Event]:
            for event in surviving_events(self.folder.journal, (*LINE_EVENTS, Segment), below):
                line.apply(event)
                yield event
            yield segment

        line.missing_steps = gaps_in(inherited(), segment.step)
        numbers = (earlier.segment for earlier in read_events(self.folder.journal, Segment))
        self._enter(segment, line, max(numbers, default=0))
        if line.missing_steps:
            self.say(describe_gaps(self.folder, line.missing_steps), "warning")

    def write_output(self, lines: str) -> None:
        """What the user's code printed."""
        self._write_log(self.redact(lines))

    def flush(self) -> None:
        with self._writing:
            taken = self._take_events()
            self._held += encode_events(taken)
            if self._journal is not None:
                data, self._held = self._held, b""
                try:
                    self._journal.append(data)
                except OSError as error:
                    self.alert("journal", f"the history is held in memory: {error.strerror}")
                else:
                    self.alert("journal", None)
            for listener in self.listeners if taken else ():
                listener(taken)

    def sync(self) -> None:
        if self.is_over:  # an engine that was given up must not save steps that the journal lacks
            raise OSError(errno.EBADF, "the launch is over")
        self._sync()

    def end(self, ending: Ending) -> None:
        self.emit(StateChanged(**ending._asdict()))
        self.flush()
        self.at_end.close()
        self.is_over = True
        self._wake.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._sync()
        self._write_status()
        if self._journal is not None:
            self._journal.close()
            self._journal = None

    def _log_events(self, batch: list[Event]) -> None:
        for event in batch:
            if (told := describe(event)) is not None:
                self._write_log(f"{timestamp(event)} {told[0].upper()} {told[1]}\n")

    def _write_log(self, lines: str) -> None:
        with contextlib.suppress(OSError):  # a full disk has its own alert
            self._log.append(text.printable(lines).encode())

    def _sync(self) -> None:
        self.flush()
        if self._journal is not None:
            self._journal.sync()

    def _work(self) -> None:
        next_lines, next_beat, listed, next_listing = 0.0, 0.0, 0, 0.0
        while True:
            if hurried := self._wake.wait(_MAIL_SECONDS):
                self._wake.clear()
            if self.is_over:
                return
            now = time.monotonic()
            if hurried or now >= next_beat:
                next_lines, next_beat = now + _JOURNAL_SECONDS, now + HEARTBEAT_SECONDS - _MAIL_SECONDS
                self._write_status()
            elif now >= next_lines:
                next_lines = now + _JOURNAL_SECONDS
                self.flush()
            with contextlib.suppress(OSError):
                # Each call to the system takes the GIL from the engine, so list only if there may be news.
                if (changed := self.folder.changed_at()) != listed or now >= next_listing:
                    listed, next_listing = changed, now + HEARTBEAT_SECONDS
                    for command in collect(self.folder, self._status.launch):
                        self.commands.put(command)

    def _write_status(self) -> None:
        status = self.status()
        self.flush()  # the status must never tell of a change that a crash could lose
        self._log.share()
        if self._journal is not None:
            status.journal_bytes = self._journal.size
            self._journal.share()
        self._heartbeat = status.heartbeat = self._heartbeat + 1
        with contextlib.suppress(OSError):  # the journal's alert tells of a full disk
            write_status(self.folder, status)


def _starting(previous: Status, name: str, lock: FileLock) -> Status:
    return msgspec.structs.replace(
        previous,
        name=name,
        state="starting",
        reason="",
        exit_code=None,
        ended_by=None,
        actions=ACTIONS,
        launch=uuid.uuid4().hex[:12],
        host=socket.gethostname(),
        pid=os.getpid(),
        locked=lock.supported,
        alerts={},
        stalled=False,
        stacks=[],
        answers=[],
    )
