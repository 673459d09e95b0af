"""Keeps a summary beside a long journal, so that a dashboard opens any run as quickly as a short one."""

import contextlib
import time
from concurrent import futures
from typing import TYPE_CHECKING

from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import FolderReader
from tui_trainer.sinks.base import Sink

if TYPE_CHECKING:
    from tui_trainer.dashboard.data.history import History

_WORTH_BYTES = 1 << 21  # of the journal, which a reader takes in within some 30 ms
_SLICE_SECONDS = 0.01  # of reading after a batch of events, so that catching up does not hold training back
_LAST_SECONDS = 2.0


class Summarizer(Sink):
    """It reads the journal as a dashboard would, and takes nothing from the events that it is handed."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._history: History | None = None
        self._due = _WORTH_BYTES

    def flush(self) -> None:
        with contextlib.suppress(OSError, Refusal):
            if self._folder.journal.stat().st_size >= self._due and self._read(_SLICE_SECONDS):
                self._write()

    def close(self, seconds: float = _LAST_SECONDS) -> None:
        """What it does not get to is left to readers, or to the next launch."""
        with contextlib.suppress(OSError, Refusal):
            if self._folder.journal.stat().st_size >= _WORTH_BYTES:
                self._read(seconds)
                self._write()

    def _read(self, seconds: float) -> bool:
        """True once it has caught up."""
        from tui_trainer.dashboard.data.history import History  # a short run is spared NumPy

        deadline = time.monotonic() + seconds
        self._history = self._history or History(FolderReader(self._folder))
        if (holds := self._history.summary_holds) and not futures.wait([holds], seconds).done:
            return False
        return not self._history.read(deadline)

    def _write(self) -> None:
        from tui_trainer.dashboard.data.summary import write_summary

        assert self._history is not None
        summary = self._history.summary()
        self._due = summary.offset + _WORTH_BYTES
        with contextlib.suppress(OverflowError):  # a setting of over 64 bits
            write_summary(self._folder, summary)
            # A larger one is written more rarely, which keeps the cost of a step the same at any length.
            self._due += self._folder.summary.stat().st_size
