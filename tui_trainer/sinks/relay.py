"""Hands events to one sink on its own thread."""

import queue
import threading
from collections.abc import Callable
from typing import Protocol

from tui_trainer.run.events import Event

_BACKLOG_BATCHES = 10_000
_CLOSING_SECONDS = 10.0


class Sink(Protocol):
    """`close`, if it has one, is called after the last event."""

    def handle(self, event: Event) -> None: ...


class Relay:
    """A sink that raises is switched off, and one that is far behind misses events. Both are told."""

    def __init__(self, name: str, sink: Sink, alert: Callable[[str, str | None], None]) -> None:
        self._name, self._sink, self._alert = name, sink, alert
        self._backlog: queue.Queue[list[Event] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, name=f"sink {name}", daemon=True)
        self._thread.start()

    def offer(self, batch: list[Event]) -> None:
        if not self._thread.is_alive():
            return
        if self._backlog.qsize() < _BACKLOG_BATCHES:
            self._backlog.put(batch)
        else:
            self._alert(f"sink {self._name}", f"the sink {self._name} is too slow, and misses events")

    def close(self) -> None:
        self._backlog.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _work(self) -> None:
        try:
            for batch in iter(self._backlog.get, None):
                for event in batch:
                    self._sink.handle(event)
            if (close := getattr(self._sink, "close", None)) is not None:
                close()
        except Exception as error:
            self._alert(f"sink {self._name}", f"the sink {self._name} failed, and is now off: {error!r}")
