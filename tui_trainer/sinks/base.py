"""What a sink is, and the thread that hands it events."""

import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tui_trainer.run.events import Event

_BACKLOG_BATCHES = 10_000
_IDLE_SECONDS = 1.0


class RunInfo(NamedTuple):
    """Apart from `name` and `seed`, nothing here holds a value from the environment, or its digest."""

    id: str
    name: str
    config: dict[str, Any]  # by dotted key
    config_text: str


class Sink:
    """The launch may yet be refused when a sink is built, so it writes nothing before `open`."""

    closing_seconds = 10.0  # how long the end of a launch waits for it
    alert: Callable[[str | None], None]  # shows a standing warning, or takes it back; its thread sets this

    def open(self) -> None:
        """Before the first event."""

    def handle(self, event: Event) -> None:
        """Gets a launch's events from its first `Segment` on, each once the journal has it."""

    def flush(self) -> None:
        """After each batch of events, and now and then when there are none."""

    def close(self) -> None:
        """After the last event."""


class SinkThread:
    """A sink that raises is switched off, and one that is far behind misses events. Both are told."""

    def __init__(self, name: str, sink: Sink, alert: Callable[[str, str | None], None]) -> None:
        self._name, self._sink = name, sink
        self._alert = sink.alert = partial(alert, f"sink {name}")
        self._backlog: queue.Queue[list[Event] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, name=f"sink {name}", daemon=True)
        self._thread.start()

    def offer(self, batch: list[Event]) -> None:
        if not self._thread.is_alive():
            return
        if self._backlog.qsize() < _BACKLOG_BATCHES:
            self._backlog.put(batch)
        else:
            self._alert(f"the sink {self._name} is too slow, and misses events")

    def close(self) -> None:
        self._backlog.put(None)
        self._thread.join(self._sink.closing_seconds)
        if self._thread.is_alive():
            self._alert(f"the sink {self._name} is too slow, and missed the end of the run")

    def _work(self) -> None:
        try:
            self._sink.open()
            for batch in iter(self._next_batch, None):
                for event in batch:
                    self._sink.handle(event)
                self._sink.flush()
            self._sink.close()
        except (Exception, SystemExit) as error:
            self._alert(f"the sink {self._name} failed, and is now off: {type(error).__name__}: {error}")

    def _next_batch(self) -> list[Event] | None:
        try:
            return self._backlog.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return []
