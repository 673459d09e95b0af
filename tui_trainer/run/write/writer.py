"""The thread between a live run and its folder: it writes the journal and status, and fetches commands."""

import contextlib
import errno
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tui_trainer.run import mailbox
from tui_trainer.run.events import Event
from tui_trainer.run.files import AppendOnlyFile
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import encode_events, open_journal
from tui_trainer.run.read.liveness import HEARTBEAT_SECONDS
from tui_trainer.run.status import encode_status, write_status

if TYPE_CHECKING:
    from tui_trainer.run.write.recorder import Recorder

_MAIL_SECONDS = 0.05
_JOURNAL_SECONDS = 0.25


class Scribe:
    """Until `open_journal`, events wait in memory, so that a launch which is refused leaves no trace."""

    def __init__(self, folder: RunFolder, recorder: "Recorder") -> None:
        self.listeners: list[Callable[[list[Event]], None]] = []  # told once the journal has the events
        self._folder = folder
        self._recorder = recorder
        self._journal: AppendOnlyFile | None = None
        self._held = b""
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._heartbeat = 0
        self._thread = threading.Thread(target=self._work, name="scribe", daemon=True)

    def start(self) -> None:
        self._write_status()
        self._thread.start()

    def open_journal(self) -> None:
        with self._lock:
            self._journal = self._journal or open_journal(self._folder)
        self.write_events()

    def hurry(self) -> None:
        self._wake.set()

    def write_events(self) -> None:
        with self._lock:
            taken = self._recorder.take_events()
            self._held += encode_events(taken)
            if self._journal is not None:
                data, self._held = self._held, b""
                try:
                    self._journal.append(data)
                except OSError as error:
                    self._recorder.alert("journal", f"the history is held in memory: {error.strerror}")
                else:
                    self._recorder.alert("journal", None)
            for listener in self.listeners if taken else ():
                listener(taken)

    def sync(self) -> None:
        if self._closing:  # an engine that was given up must not save steps that the journal lacks
            raise OSError(errno.EBADF, "the launch is over")
        self._sync()

    def _sync(self) -> None:
        self.write_events()
        if self._journal is not None:
            self._journal.sync()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._sync()
        self._write_status()
        if self._journal is not None:
            self._journal.close()
            self._journal = None

    def _work(self) -> None:
        launch, next_lines, next_beat = self._recorder.status().launch, 0.0, 0.0
        listed, next_listing = 0, 0.0
        while True:
            if hurried := self._wake.wait(_MAIL_SECONDS):
                self._wake.clear()
            if self._closing:
                return
            now = time.monotonic()
            if hurried or now >= next_beat:
                next_lines, next_beat = now + _JOURNAL_SECONDS, now + HEARTBEAT_SECONDS - _MAIL_SECONDS
                self._write_status()
            elif now >= next_lines:
                next_lines = now + _JOURNAL_SECONDS
                self.write_events()
            with contextlib.suppress(OSError):
                # Listing takes the GIL from the engine once for each file, so look only if there may be news.
                if (changed := self._folder.path.stat().st_mtime_ns) != listed or now >= next_listing:
                    listed, next_listing = changed, now + HEARTBEAT_SECONDS
                    for command in mailbox.collect(self._folder, launch):
                        self._recorder.commands.put(command)

    def _write_status(self) -> None:
        status = self._recorder.status()
        self.write_events()  # the status must never tell of a change that a crash could lose
        if self._journal is not None:
            status.journal_bytes = self._journal.size
        self._heartbeat = status.heartbeat = self._heartbeat + 1
        with contextlib.suppress(OSError):  # the journal's alert tells of a full disk
            write_status(self._folder, encode_status(status))
