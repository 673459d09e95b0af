"""One process's line to the watcher: news goes out in batches, and orders come in at a meeting.

A message is a JSON list that begins with its kind. To meet, the watcher asks each rank for the next step that
it has not passed, and names the latest. A thread answers that, so no rank waits for another's progress, and
the script's own collectives are never touched.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

Message = list[Any]

_BATCH_SECONDS = 0.2
_UNDECIDED = 0  # as a meeting's step: before all steps, so that none is passed meanwhile


def encode(messages: list[Message]) -> bytes:
    return json.dumps(messages).encode() + b"\n"


def receive(connection: socket.socket) -> Iterator[Message]:
    """Until the other end has gone. It takes no buffered file, whose lock a forked child would inherit."""
    rest = b""
    with contextlib.suppress(OSError):
        while data := connection.recv(1 << 20):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                yield from json.loads(line)


class Channel:
    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # whatever default the script has set
        try:
            self._socket.connect(address)
        except OSError:
            self._socket.close()
            raise
        self.is_open = True
        self.passed = 0  # the last step after which the script looked for a meeting
        self.meeting: int | None = None  # the step after which it must wait for orders
        self._asked = 0  # the number of the watcher's last message, which an answer repeats
        self._outbox: collections.deque[Message] = collections.deque()
        self._orders: collections.deque[Message] = collections.deque()
        self._sending, self._changed = threading.Lock(), threading.Condition()
        self.post = self._outbox.append
        for work in (self._listen, self._send_batches):
            threading.Thread(target=work, name="tui-trainer", daemon=True).start()

    def answer(self, value: Any = None, refusal: str | None = None) -> None:
        self.post(["answer", self._asked, value, refusal])
        self.flush()

    def flush(self) -> None:
        with self._sending, contextlib.suppress(OSError):
            if batch := [self._outbox.popleft() for _ in range(len(self._outbox))]:
                self._socket.sendall(encode(batch), getattr(socket, "MSG_NOSIGNAL", 0))

    def next_order(self) -> Message | None:
        """Waits while the meeting lasts. None means that the script goes on."""
        with self._changed:
            while self.meeting is not None and self.meeting <= self.passed:
                if self._orders:
                    return self._orders.popleft()
                self._changed.wait(_BATCH_SECONDS)  # a signal may have come to another thread
        return None

    def close(self) -> None:
        self.is_open = False
        self.flush()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def let_go(self) -> None:
        """In a forked child, where a shutdown would cut the parent's line too."""
        self.is_open = False
        with contextlib.suppress(OSError):
            os.close(self._socket.detach())

    def _send_batches(self) -> None:
        while self.is_open:
            time.sleep(_BATCH_SECONDS)
            self.flush()

    def _listen(self) -> None:
        is_expected = False
        for asked, kind, *arguments in receive(self._socket):
            with self._changed:
                self._asked = asked
                if kind == "propose":
                    self.meeting = _UNDECIDED
                    self.answer(self.passed + 1)
                elif kind == "meet":
                    self.meeting = arguments[0]
                    self._orders.append(["arrive"])
                elif kind in ("go", "bye"):
                    self.meeting, is_expected = None, kind == "bye"
                    self._orders.clear()
                else:
                    self._orders.append([kind, *arguments])
                self._changed.notify()
        if self.is_open and not is_expected:
            with contextlib.suppress(OSError, ValueError):
                print(f"tui-trainer has gone, and process {os.getpid()} goes on unwatched", file=sys.stderr)
        with self._changed:
            self.is_open, self.meeting = False, None
            self._changed.notify()
        with self._sending:
            self._socket.close()
