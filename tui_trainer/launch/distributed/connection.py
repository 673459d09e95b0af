"""A connection between rank 0 and one follower, and the messages on it.

It carries what a collective cannot: news of a rank that is failing, and by breaking, of one that has died.
"""

import contextlib
import os
import pickle
import socket
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tui_trainer.engine.start import Start
from tui_trainer.launch.process.capture import point_at_nothing
from tui_trainer.run import linux

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


@dataclass(frozen=True)
class Assignment:
    """To a follower: take part in this launch."""

    folder: Path
    config_text: str | None  # None for a config with live objects, of which each rank has its own
    seed: int
    start: Start
    store_port: int
    launch: str


@dataclass(frozen=True)
class Shutdown:
    exit_code: int
    result: Any = None  # of `fit`, which returns it on every rank


@dataclass(frozen=True)
class Ready:
    """A follower is about to join the process group."""


@dataclass(frozen=True)
class Done:
    """A follower's part in a launch is over."""


@dataclass(frozen=True)
class Printed:
    lines: str


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.set_inheritable(False)
        if connection.family != socket.AF_UNIX:
            linux.give_up_on_silence(connection)
        _sockets.add(connection)
        self._connection, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """From any thread. That the other end has gone shows in `receive`."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(pickle.dumps(message))

    def receive(self) -> Any:
        """None once the line is broken."""
        try:
            return pickle.load(self._reader)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return None

    def hang_up(self) -> None:
        """From any thread. It ends a `receive` that is waiting."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._reader.close()
        self._connection.close()


def _let_go_in_child() -> None:
    """A forked loader worker must not keep a dead rank's line open."""
    point_at_nothing(*(descriptor for one in _sockets if (descriptor := one.fileno()) >= 0))


os.register_at_fork(after_in_child=_let_go_in_child)
