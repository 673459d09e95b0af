"""The engine's end of a run: events go out, commands come in."""

import bisect
import copy
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tui_trainer.run.commands import Command
from tui_trainer.run.events import Alert, Answered, Event, Level, Message, Scalars, Segment
from tui_trainer.run.status import Status

_SPEED_SECONDS = 10.0
_OUTLOOK_SECONDS = 1800.0  # long enough to take in evaluations and saves

Speed = tuple[float | None, float | None, float | None]  # steps, samples and tokens a second
_UNKNOWN: Speed = None, None, None


class Reporter:
    """Keeps nothing, as suits a rank that does not write the run folder. `RunWriter` keeps everything.

    Any thread may call these methods, and only `sync` and `open_segment` wait for the disk.
    """

    def __init__(self) -> None:
        self.commands: queue.SimpleQueue[Command] = queue.SimpleQueue()  # safe in a signal handler
        self.next_lr: float | None = None
        self.activity = ""
        self.beats = 0  # rises with each step, and each batch of an evaluation
        self.is_over = False  # the launch has ended, perhaps without its engine

    def emit(self, event: Event, step: int | None = None) -> None:
        """`step` is for news of an earlier step than the current one."""

    def log_step(
        self,
        step: int,
        epoch: int,
        samples: int,
        seconds: float,
        values: Mapping[str, float],
        tokens: float = 0,
    ) -> None:
        """Takes over `values`."""

    def open_segment(self, segment: Segment) -> None:
        """Go on from `segment.step`, leaving behind whatever came after it."""

    def mark(self) -> tuple[int, int]:
        """The current segment and its newest event."""
        return 0, 0

    def sync(self) -> None:
        """Make all events so far survive a power cut. Raises OSError."""

    def say(self, text: str, level: Level = "info") -> None:
        self.emit(Message(text=text, level=level))

    def alert(self, key: str, text: str | None) -> None:
        self.emit(Alert(key=key, text=text))

    def answer(self, command: Command, text: str, *, ok: bool = True, step: int | None = None) -> None:
        self.emit(
            Answered(id=command.id, command=str(command), source=command.source, ok=ok, text=text), step
        )


class _Point(NamedTuple):
    seconds: float
    steps: int
    samples: int
    tokens: float


class Pace:
    """Measured on the run's own clock, which stands still during a pause."""

    def __init__(self) -> None:
        self._points: list[_Point] = []

    def add(self, block: Scalars) -> None:
        *_, samples, tokens = self._points[-1] if self._points else _Point(0, 0, 0, 0)
        self._points.append(_Point(block.ended, block.step, samples + block.samples, tokens + block.tokens))
        del self._points[: self._start_of(_OUTLOOK_SECONDS)]

    def speed(self, span: float = _SPEED_SECONDS) -> Speed:
        """Over the last `span` seconds."""
        if not self._points:
            return _UNKNOWN
        first, last = self._points[self._start_of(span)], self._points[-1]
        if (seconds := last.seconds - first.seconds) <= 0:
            return _UNKNOWN
        steps, samples, tokens = (
            (now - then) / seconds for now, then in zip(last[1:], first[1:], strict=True)
        )
        return steps, samples if last.samples else None, tokens or None

    def seconds_left(self, total_steps: int | None) -> float | None:
        speed = self.speed(_OUTLOOK_SECONDS)[0]
        if speed is None or speed <= 0 or total_steps is None:
            return None
        return max(0, total_steps - self._points[-1].steps) / speed

    def _start_of(self, span: float) -> int:
        """The index of the newest point that is at least `span` seconds old, or else of the oldest."""
        then = self._points[-1].seconds - span
        return max(0, bisect.bisect(self._points, then, key=lambda point: point.seconds) - 1)


class Recorder(Reporter):
    """Numbers a launch's events and keeps the status that follows, in memory. `RunWriter` adds the disk."""

    def __init__(self, status: Status, redact: Callable[[str], str], last: Event | None) -> None:
        """`last` is the newest event of the launches before."""
        super().__init__()
        self.redact = redact
        self.refine: Callable[[Status], Status] = lambda status: status  # a group adds its member's figures
        self.on_event: Callable[[Event], None] = lambda _: None  # told at once, on the thread that emits
        self._status = status
        self._lock = threading.RLock()
        self._unwritten: list[Event] = []
        self._pace = Pace()
        self._seq, self._segment = (last.seq, last.segment) if last else (0, 0)
        self._step, self._epoch, self._seconds = status.step, 0, status.seconds
        self._steps: list[int] = []  # these four are of the block that is being filled
        self._rows: list[Mapping[str, float]] = []
        self._samples, self._tokens = 0, 0.0

    def emit(self, event: Event, step: int | None = None) -> None:
        for name in ("text", "reason"):
            if text := getattr(event, name, None):
                setattr(event, name, self.redact(text))
        with self._lock:
            if isinstance(event, Alert) and self._status.alerts.get(event.key) == event.text:
                return
            self._close_block()
            self._add(event, self._step if step is None else step)
        self.on_event(event)

    def log_step(
        self,
        step: int,
        epoch: int,
        samples: int,
        seconds: float,
        values: Mapping[str, float],
        tokens: float = 0,
    ) -> None:
        with self._lock:
            if epoch != self._epoch or step < self._step:
                self._close_block()
            self._steps.append(step)
            self._rows.append(values)
            self._samples += samples
            self._tokens += tokens
            self._step, self._epoch, self._seconds = step, epoch, seconds

    def add_to_step(self, values: Mapping[str, float]) -> None:
        """For values that come after their step was logged."""
        with self._lock:
            if self._rows:
                self._rows[-1] = {**self._rows[-1], **values}
            else:
                self.log_step(self._step, self._epoch, 0, self._seconds, values)

    def mark(self) -> tuple[int, int]:
        with self._lock:
            self._close_block()
            return self._segment, self._seq

    def move_to(self, step: int) -> None:
        """For a group, whose steps are taken by its members."""
        self._step = step

    def status(self) -> Status:
        """A copy, which later events leave alone."""
        with self._lock:
            status = copy.copy(self._status)
            status.metrics, status.alerts = dict(status.metrics), dict(status.alerts)
            status.skips = copy.copy(status.skips)
            speed = self._pace.speed() if status.state == "running" else _UNKNOWN
            status.steps_per_second, status.samples_per_second, status.tokens_per_second = speed
            status.seconds_left = self._pace.seconds_left(status.total_steps) if status.live else None
        if status.stalled:
            status.forget_pace()
        status.lr = status.lr if self.next_lr is None else self.next_lr
        status.activity = self.activity if status.live else ""
        status.updated = time.time()
        return self.refine(status)

    def _take_events(self) -> list[Event]:
        with self._lock:
            self._close_block()
            taken, self._unwritten = self._unwritten, []
        return taken

    def _enter(self, segment: Segment, line: Status, highest: int) -> None:
        """`line` is the status of what the segment inherits, and `highest` the journal's last segment."""
        with self._lock:
            self._close_block()
            # A checkpoint that came without its journal has numbers of its own.
            self._segment = 1 + max(self._segment, segment.parent or 0, highest)
            self._seq = max(self._seq, segment.inherited)
            self._step, self._pace, best = segment.step, Pace(), self._status.best
            self._status.take_line(line)
            self._add(segment, segment.step)
            was_lost = best and any(first <= best.step <= last for first, last in line.missing_steps)
            if best and was_lost and segment.cause == "resume":
                self._add(copy.copy(best), best.step)  # only `status.json` still knew of it

    def _add(self, event: Event, step: int) -> None:
        self._seq += 1
        event.seq, event.time, event.segment, event.step = self._seq, time.time(), self._segment, step
        self._status.apply(event)
        self._unwritten.append(event)

    def _close_block(self) -> None:
        if not (rows := self._rows):
            return
        names = dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)
        is_dense = self._steps == list(range(self._status.step + 1, self._status.step + 1 + len(rows)))
        block = Scalars(
            first_step=self._steps[0],
            steps=None if is_dense else self._steps,
            epoch=self._epoch,
            samples=self._samples,
            tokens=self._tokens,
            started=min(self._status.seconds, self._seconds),
            ended=self._seconds,
            columns={name: [row.get(name) for row in rows] for name in names},
        )
        self._steps, self._rows, self._samples, self._tokens = [], [], 0, 0.0
        self._add(block, self._step)
        self._pace.add(block)
