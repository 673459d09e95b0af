"""Which of a run's numbers and samples the server lacks."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tui_trainer.run.events import Evaluated, Event, Sample, Scalars, Segment
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, Lineage, read_events
from tui_trainer.run.read.history import values_by_step

_BATCH_BYTES = 100_000  # of the journal, which hold about 5,000 points


class Point(NamedTuple):
    name: str
    value: float
    milliseconds: int  # the same at every try, which lets the server drop a point that it gets twice
    step: int


class UploadState(msgspec.Struct):
    """`mlflow.json`."""

    run_id: str = ""
    sent: dict[int, int] = {}  # by segment, the last of its events that the server has
    last_sample: int = 0  # the seq of the newest that it has


def read_state(folder: RunFolder) -> UploadState:
    try:
        return msgspec.json.decode(folder.mlflow.read_bytes(), type=UploadState)
    except (OSError, msgspec.DecodeError):
        return UploadState()


def write_state(folder: RunFolder, state: UploadState) -> None:
    with contextlib.suppress(OSError):  # without it, points are merely sent again
        write_whole(folder.mlflow, msgspec.json.encode(state) + b"\n", durable=False)


class Backlog:
    """MLflow cannot delete a point, so a step that is trained again is sent only if its value differs."""

    def __init__(self, folder: RunFolder, state: UploadState) -> None:
        self._folder, self._state = folder, state
        self._start_over()

    def batches(self) -> Iterator[list[Point]]:
        """To the journal's present end. Asking for the next batch confirms that the last one arrived."""
        while events := self._reader.read(_BATCH_BYTES):
            begun = {event.segment for event in events if isinstance(event, Segment)}
            if begun - self._lineage.segments.keys():
                self._start_over()
                continue
            unsent = [event for event in events if self._survives(event) and not self._was_sent(event)]
            if points := [point for event in unsent for point in self._new_points(event)]:
                yield points
            if unsent:
                self._state.sent |= {event.segment: event.seq for event in unsent}
                write_state(self._folder, self._state)

    def samples(self) -> Iterator[Sample]:
        """After `batches`, and confirmed in the same way."""
        for event in self._sample_reader:
            is_ahead = event.segment not in self._lineage.segments  # of what `batches` has seen
            if (
                isinstance(event, Sample)
                and event.seq > self._state.last_sample
                and (is_ahead or self._survives(event))
            ):
                yield event
                self._state.last_sample = event.seq
                write_state(self._folder, self._state)

    def _start_over(self) -> None:
        journal = self._folder.journal
        self._lineage = Lineage(read_events(journal, Segment))
        self._reader = JournalReader(self._folder, [Segment, Scalars, Evaluated])
        self._sample_reader = JournalReader(self._folder, [Sample])
        self._may_recur: set[tuple[int, str, str]] = set()
        undone: set[int] = set()
        for event in filter(self._was_sent, JournalReader(journal, [Scalars, Evaluated])):
            if not self._survives(event):
                undone.update(point.step for point in _points(event))
            if isinstance(event, Evaluated) or not self._survives(event):
                self._may_recur.update(map(_identity, _points(event)))
        self.undone_steps = _as_ranges(undone)  # of the points that the server has, and that no longer count

    def _new_points(self, event: Event) -> list[Point]:
        points = [point for point in _points(event) if _identity(point) not in self._may_recur]
        if isinstance(event, Evaluated):  # one step may be evaluated twice
            self._may_recur.update(map(_identity, points))
        return points

    def _survives(self, event: Event) -> bool:
        return self._lineage.survives(event.segment, event.seq)

    def _was_sent(self, event: Event) -> bool:
        return event.seq <= self._state.sent.get(event.segment, 0)


def _points(event: Event) -> Iterator[Point]:
    for step, time, values in values_by_step(event):
        yield from (Point(name, value, int(1000 * time), step) for name, value in values.items())


def _as_ranges(steps: set[int]) -> str:
    """Such as `7-10, 12`."""
    firsts = sorted(step for step in steps if step - 1 not in steps)
    lasts = sorted(step for step in steps if step + 1 not in steps)
    ranges = zip(firsts, lasts, strict=True)
    return ", ".join(f"{first}-{last}" if last > first else f"{first}" for first, last in ranges)


def _identity(point: Point) -> tuple[int, str, str]:
    return point.step, point.name, repr(point.value)  # NaN equals NaN as text
