"""The thread between a live run and its folder: it writes the journal and status, and fetches commands."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tui_trainer.run import mailbox
from tui_trainer.run.events import Event
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import AppendOnlyFile, encode_events, open_journal
from tui_trainer.run.status import encode_status, write_status
from tui_trainer.run.watch import HEARTBEAT_SECONDS

if TYPE_CHECKING:
    from tui_trainer.run.recorder import Recorder

_ROUND_SECONDS = 0.25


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
            self._journal = self._journal or open_journal(self._folder.journal)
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
        self.write_events()
        if self._journal is not None:
            self._journal.sync()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self.sync()
        self._write_status()
        if self._journal is not None:
            self._journal.close()
            self._journal = None

    def _work(self) -> None:
        next_beat = 0.0
        while True:
            hurried = self._wake.wait(_ROUND_SECONDS)
            self._wake.clear()
            if self._closing:
                return
            self.write_events()
            if hurried or time.monotonic() >= next_beat:
                next_beat = time.monotonic() + HEARTBEAT_SECONDS - _ROUND_SECONDS / 2
                self._write_status()
            with contextlib.suppress(OSError):
                for command in mailbox.collect(self._folder, self._recorder.status().launch):
                    self._recorder.commands.put(command)

    def _write_status(self) -> None:
        status = self._recorder.status()
        self.write_events()  # the status must never tell of a change that a crash could lose
        self._heartbeat = status.heartbeat = self._heartbeat + 1
        with contextlib.suppress(OSError):  # the journal's alert tells of a full disk
            write_status(self._folder, encode_status(status))
