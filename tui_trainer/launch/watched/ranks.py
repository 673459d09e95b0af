"""The script's processes, as they call in, and the meeting at which all of them take an order."""

import contextlib
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tui_trainer.errors import Refusal
from tui_trainer.watching.channel import Message, encode, receive

_ROUND_SECONDS = 0.05
_JOINING_SECONDS = 10.0  # between the first steps of two ranks
_STRAGGLING_SECONDS = 30.0  # that the ranks wait for one of them
_LAST_WORDS_SECONDS = 2.0
_LONGEST_TEMPORARY = 70  # a socket's path has about 100 bytes


class NoFurtherStep(Refusal):
    """The process has ended, or the watching has."""


@dataclass(eq=False)
class Process:
    connection: socket.socket
    rank: int | None = None  # from its first step on
    size: int = 1
    pid: int | None = None
    joined: float = 0.0
    plan: dict[str, Any] = field(default_factory=dict)  # what it has told of its loop
    answer: tuple[int, Any, str | None] = (0, None, None)  # to which message, the value, and any refusal
    is_gone: bool = False

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # its reader finds out
            self.connection.sendall(encode([message]))


class Ranks:
    def __init__(self, hear: Callable[[Process, Message], None], fail: Callable[[Exception], None]) -> None:
        """Both are called on the threads that listen."""
        self._hear, self._fail = hear, fail
        is_short = len(tempfile.gettempdir()) < _LONGEST_TEMPORARY
        self._directory = tempfile.mkdtemp(prefix="tui-trainer-", dir=None if is_short else "/tmp")
        self.address = f"{self._directory}/socket"  # only this user may enter the folder
        self._server = socket.create_server(self.address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        self._server.settimeout(_ROUND_SECONDS)
        self._processes: list[Process] = []
        self._met: list[Process] = []
        self._asked = 0
        self._closing = False
        self._changed = threading.Condition()
        self._accepting = threading.Thread(target=self._accept, name="ranks", daemon=True)
        self._accepting.start()

    @property
    def training(self) -> list[Process]:
        return [process for process in self._processes if process.rank is not None]

    def obstacle(self) -> str | None:
        """Why an order would not reach each rank, and no other process."""
        training = self.training
        ranks = [process.rank for process in training]
        if len(set(ranks)) < len(ranks) or len({process.size for process in training}) > 1:
            return "several processes train, and they are not the ranks of one job"
        if self._is_joining(training) or len(ranks) == training[0].size:
            return None
        return f"it would reach only {len(ranks)} of the script's {training[0].size} ranks"

    def meet(self) -> int:
        """Returns the step after which all ranks now wait, until `release`. Raises `Refusal`."""
        with self._changed:
            while self._is_joining(self.training) and not self._closing:
                self._changed.wait(_ROUND_SECONDS)
            if self._closing:
                raise NoFurtherStep("the script took no further step")
            if obstacle := self.obstacle():
                raise Refusal(obstacle)
            self._met = self.training
        latest = max(self.ask("propose", patience=_STRAGGLING_SECONDS))
        step, *others = set(self.ask("meet", latest, patience=_STRAGGLING_SECONDS))
        if others:
            raise Refusal("the script's ranks do not take their steps together")
        return int(step)

    def ask(self, *order: Any, patience: float = float("inf")) -> list[Any]:
        """Each rank's answer. `patience` counts from the first one. Raises `Refusal`."""
        with self._changed:
            self._asked += 1
            for process in self._met:
                process.send([self._asked, *order])
            deadline = float("inf")
            while late := [process for process in self._met if process.answer[0] != self._asked]:
                if self._closing or any(process.is_gone for process in late):
                    raise NoFurtherStep("the script took no further step")
                if len(late) < len(self._met):
                    deadline = min(deadline, time.monotonic() + patience)
                if time.monotonic() > deadline:
                    raise Refusal(f"rank {late[0].rank} did not keep up with the others")
                self._changed.wait(_ROUND_SECONDS)
        if refusal := next(filter(None, (process.answer[2] for process in self._met)), None):
            raise Refusal(refusal)
        return [process.answer[1] for process in self._met]

    @property
    def are_waiting(self) -> bool:
        return bool(self._met) and not any(process.is_gone for process in self._met)

    def release(self) -> None:
        for process in self._met:
            process.send([0, "go"])
        self._met = []

    def close(self) -> None:
        """Hears out those that have ended. Any others go on unwatched."""
        with self._changed:
            if self._closing:
                return
            self._closing = True
        self._accepting.join()
        with self._changed:
            for process in self._processes:
                process.send([0, "bye"])
            self._changed.wait_for(lambda: not self._processes, _LAST_WORDS_SECONDS)
        self._server.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _is_joining(self, training: list[Process]) -> bool:
        if not training:
            return True
        is_early = time.monotonic() - max(process.joined for process in training) < _JOINING_SECONDS
        return len(training) < training[0].size and is_early

    def _accept(self) -> None:
        while True:
            was_closing = self._closing
            try:
                process = Process(self._server.accept()[0])
            except TimeoutError:
                if was_closing:
                    return None
            except OSError as error:
                return self._fail(error)
            else:
                with self._changed:
                    self._processes = [*self._processes, process]
                threading.Thread(target=self._listen, args=(process,), name="rank", daemon=True).start()

    def _listen(self, process: Process) -> None:
        try:
            for message in receive(process.connection):
                if message[0] == "answer":
                    with self._changed:
                        process.answer = tuple(message[1:])
                        self._changed.notify_all()
                    continue
                if message[0] == "hello":
                    process.joined = time.monotonic()
                    process.size, process.pid, process.rank = message[2], message[3], message[1]
                self._hear(process, message)
        except Exception as error:
            self._fail(error)
        with self._changed:
            process.is_gone = True
            self._processes = [other for other in self._processes if other is not process]
            process.connection.close()
            self._changed.notify_all()
