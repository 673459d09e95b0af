"""Numbers the events of a launch, and keeps the status that follows from them."""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from tui_trainer.run import events
from tui_trainer.run.events import Event, Scalars, Segment
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import last_event, read_events
from tui_trainer.run.pace import Pace
from tui_trainer.run.read.gaps import describe_gaps, gaps_in
from tui_trainer.run.read.lineage import surviving_events
from tui_trainer.run.status import LINE_EVENTS, Status
from tui_trainer.run.write.reporter import Reporter
from tui_trainer.run.write.writer import Scribe

_TEXT_FIELDS = ("text", "reason")


class Recorder(Reporter):
    """Holds events in memory. Its `scribe` takes them to the disk and the sinks, on a thread of its own."""

    def __init__(self, folder: RunFolder, status: Status, redact: Callable[[str], str]) -> None:
        super().__init__()
        self.folder = folder
        self.scribe = Scribe(folder, self)
        self.refine: Callable[[Status], Status] = lambda status: status  # a run of folds adds the fold's
        self._status = status
        self._redact = redact
        self._lock = threading.RLock()
        self._unwritten: list[Event] = []
        self._pace = Pace()
        last = last_event(folder.journal)
        self._seq, self._segment = (last.seq, last.segment) if last else (0, 0)
        self._step, self._epoch, self._seconds = status.step, 0, status.seconds
        self._rows: list[Mapping[str, float]] = []
        self._samples = 0

    def emit(self, event: Event, step: int | None = None) -> None:
        for name in _TEXT_FIELDS:
            if text := getattr(event, name, None):
                setattr(event, name, self._redact(text))
        with self._lock:
            if isinstance(event, events.Alert) and self._status.alerts.get(event.key) == event.text:
                return
            self._close_block()
            self._add(event, self._step if step is None else step)
        if isinstance(event, events.Answered | events.StateChanged):
            self.scribe.hurry()

    def log_step(
        self, step: int, epoch: int, samples: int, seconds: float, values: Mapping[str, float]
    ) -> None:
        with self._lock:
            if epoch != self._epoch:
                self._close_block()
            self._rows.append(values)
            self._samples += samples
            self._step, self._epoch, self._seconds = step, epoch, seconds

    def open_segment(self, segment: Segment) -> None:
        journal = self.folder.journal
        self.scribe.write_events()
        numbers = [earlier.segment for earlier in read_events(journal, Segment)]
        line = Status()

        def applied() -> Iterator[Event]:
            for event in surviving_events(
                journal, (*LINE_EVENTS, Segment), (segment.parent, segment.inherited)
            ):
                line.apply(event)
                yield event
            yield segment

        gaps = gaps_in(applied(), segment.step)
        with self._lock:
            best = self._status.best
            self._close_block()
            # A checkpoint that came without its journal has numbers of its own.
            self._segment = 1 + max(self._segment, segment.parent or 0, *numbers)
            self._seq = max(self._seq, segment.inherited)
            self._step, self._pace = segment.step, Pace()
            self._status.take_line(line)
            self._status.missing_steps = gaps
            self._add(segment, segment.step)
            if segment.cause == "resume" and best and any(first <= best.step <= last for first, last in gaps):
                self._add(copy.copy(best), best.step)  # only the snapshot still knew of it
        if gaps:
            self.say(describe_gaps(self.folder, gaps), "warning")

    def mark(self) -> tuple[int, int]:
        with self._lock:
            self._close_block()
            return self._segment, self._seq

    def sync(self) -> None:
        self.scribe.sync()

    def take_events(self) -> list[Event]:
        with self._lock:
            self._close_block()
            taken, self._unwritten = self._unwritten, []
        return taken

    def status(self) -> Status:
        """A copy, which later events leave alone."""
        with self._lock:
            status = copy.copy(self._status)
            status.metrics, status.alerts = dict(status.metrics), dict(status.alerts)
            status.skips = copy.copy(status.skips)
            running = status.state == "running"
            status.steps_per_second, status.samples_per_second = (
                self._pace.speed() if running else (None, None)
            )
            status.seconds_left = self._pace.seconds_left(status.total_steps) if status.live else None
        status.lr = status.lr if self.next_lr is None else self.next_lr
        status.activity = self.activity if status.live else ""
        status.updated = time.time()
        return self.refine(status)

    def move_to(self, step: int) -> None:
        """For a run whose steps are taken by its folds."""
        self._step = step

    def _add(self, event: Event, step: int) -> None:
        self._seq += 1
        event.seq, event.time, event.segment, event.step = self._seq, time.time(), self._segment, step
        self._status.apply(event)
        self._unwritten.append(event)

    def _close_block(self) -> None:
        if not (rows := self._rows):
            return
        names = dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)
        block = Scalars(
            first_step=self._step - len(rows) + 1,
            epoch=self._epoch,
            samples=self._samples,
            started=min(self._status.seconds, self._seconds),
            ended=self._seconds,
            columns={name: [row.get(name) for row in rows] for name in names},
        )
        self._rows, self._samples = [], 0
        self._add(block, self._step)
        self._pace.add(block)
