"""Which of a run's numbers the server lacks."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tui_trainer.run.events import Evaluated, Event, Scalars, Segment
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, Lineage, read_events
from tui_trainer.run.read.history import Row, rows_of

_ENOUGH_POINTS = 5000


class Point(NamedTuple):
    name: str
    value: float
    milliseconds: int  # the same at every try, which lets the server drop a point that it gets twice
    step: int


class UploadState(msgspec.Struct):
    """`mlflow.json`."""

    run_id: str = ""
    sent: dict[int, int] = {}  # by segment, the last of its events that the server has


def read_state(folder: RunFolder) -> UploadState:
    try:
        return msgspec.json.decode((folder.path / "mlflow.json").read_bytes(), type=UploadState)
    except (OSError, msgspec.DecodeError):
        return UploadState()


def write_state(folder: RunFolder, state: UploadState) -> None:
    with contextlib.suppress(OSError):  # without it, points are merely sent again
        write_whole(folder.path / "mlflow.json", msgspec.json.encode(state) + b"\n", durable=False)


class Backlog:
    """MLflow cannot delete a point, so a step that is trained again is sent only if its value differs."""

    def __init__(self, folder: RunFolder, state: UploadState) -> None:
        self._folder, self._state = folder, state
        self._start_over()

    def batches(self) -> Iterator[list[Point]]:
        """To the journal's present end. Asking for the next batch confirms that the last one arrived."""
        points: list[Point] = []
        for event in self._reader:
            if event.segment not in self._lineage.segments and isinstance(event, Segment):
                yield from self._hand_over(points)
                self._start_over()
                yield from self.batches()
                return
            if self._survives(event) and not self._was_sent(event):
                points += self._points(event)
                self._reached[event.segment] = event.seq
            if len(points) >= _ENOUGH_POINTS:
                yield from self._hand_over(points)
                points = []
        yield from self._hand_over(points)

    def _start_over(self) -> None:
        journal = self._folder.journal
        self._lineage = Lineage(read_events(journal, Segment))
        self._reader = JournalReader(self._folder, [Segment, Scalars, Evaluated])
        self._reached = dict(self._state.sent)
        self._may_recur: set[tuple[int, str, str]] = set()
        undone: set[int] = set()
        for event in filter(self._was_sent, JournalReader(journal, [Scalars, Evaluated])):
            if not self._survives(event):
                undone.update(row.step for row in rows_of(event))
            if isinstance(event, Evaluated) or not self._survives(event):
                self._may_recur.update(map(_identity, rows_of(event)))
        self.undone_steps = _as_ranges(undone)  # of the points that the server has, and that no longer count

    def _hand_over(self, points: list[Point]) -> Iterator[list[Point]]:
        if points:
            yield points
        if self._reached != self._state.sent:
            self._state.sent = dict(self._reached)
            write_state(self._folder, self._state)

    def _points(self, event: Event) -> list[Point]:
        rows = [row for row in rows_of(event) if _identity(row) not in self._may_recur]
        pace = 0.0
        if isinstance(event, Scalars):
            pace = (event.ended - event.started) / (event.step - event.first_step + 1)
        else:
            self._may_recur.update(map(_identity, rows))  # one step may be evaluated twice
        return [
            Point(row.name, row.value, int(1000 * (event.time - (event.step - row.step) * pace)), row.step)
            for row in rows
        ]

    def _survives(self, event: Event) -> bool:
        return self._lineage.survives(event.segment, event.seq)

    def _was_sent(self, event: Event) -> bool:
        return event.seq <= self._state.sent.get(event.segment, 0)


def _as_ranges(steps: set[int]) -> str:
    """Such as `7-10, 12`."""
    firsts = sorted(step for step in steps if step - 1 not in steps)
    lasts = sorted(step for step in steps if step + 1 not in steps)
    ranges = zip(firsts, lasts, strict=True)
    return ", ".join(f"{first}-{last}" if last > first else f"{first}" for first, last in ranges)


def _identity(row: Row) -> tuple[int, str, str]:
    return row.step, row.name, repr(row.value)  # NaN equals NaN as text
