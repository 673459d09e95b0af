"""Writes to a terminal or a pipe without ever making the caller wait, however slow or dead it is."""

import os
import select
import threading
from collections import deque

_PIECE_BYTES = 4096  # small, so that a slow link can be told from a stalled one
_STALLED_SECONDS = 2.0


class BackgroundWriter:
    def __init__(self) -> None:
        self.backlog = 0  # bytes
        self._pieces: deque[tuple[int, bytes]] = deque()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._work, name="output", daemon=True).start()

    def write(self, descriptor: int, data: bytes) -> None:
        with self._changed:
            starts = range(0, len(data), _PIECE_BYTES)
            self._pieces.extend((descriptor, data[start : start + _PIECE_BYTES]) for start in starts)
            self.backlog += len(data)
            self._changed.notify_all()

    def close(self) -> bool:
        """Waits for the backlog to go out. False if it has stopped moving, and was given up."""
        with self._changed:
            while self.backlog and self._changed.wait(_STALLED_SECONDS):
                pass
            self._closed = True
            self._changed.notify_all()
            return not self.backlog

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces or self._closed)
                if self._closed:
                    return
                descriptor, data = self._pieces.popleft()
            write_all(descriptor, data)
            with self._changed:
                self.backlog -= len(data)
                self._changed.notify_all()


def write_unless_stalled(descriptor: int, data: bytes) -> None:
    writer = BackgroundWriter()
    writer.write(descriptor, data)
    writer.close()


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:  # a terminal that hung up, or a closed pipe
            return
