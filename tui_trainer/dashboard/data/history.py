"""A run's journal, folded as it grows: the curves of the surviving line, and what rewinds left behind."""

import struct
import time
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from operator import iadd
from typing import cast

import numpy as np
from msgspec.structs import replace

from tui_trainer.dashboard.data.facts import Facts
from tui_trainer.dashboard.data.series import (
    COUNT,
    FIRST,
    LAST,
    NO_BUCKETS,
    NON_FINITE,
    Floats,
    Series,
    merged,
)
from tui_trainer.run import events
from tui_trainer.run.events import Evaluated, Event, Scalars
from tui_trainer.run.journal import Lineage
from tui_trainer.run.read.reader import RunReader

LAYER_TRENDS = {"grad_norm": "gradient", "update_ratio": "update ratio"}

_FOLD_AFTER_VALUES = 100_000  # of all series together: folding each as it grows takes twice as long
_ABANDONED_LINES = 6
_ABANDONED_BUCKETS = 256
_LAYERS_FOLLOWED = 4
CHUNK_BYTES = 1 << 17

Numbers = Scalars | Evaluated


class History:
    def __init__(self, run: RunReader) -> None:
        self.facts = Facts()
        self.series: dict[str, Series] = defaultdict(Series)
        self.evaluated: set[str] = set()  # the names that evaluations log, as against steps
        self.abandoned: deque[dict[str, Floats]] = deque(maxlen=_ABANDONED_LINES)
        self.marks: dict[str, Series] = defaultdict(Series)
        self.seconds = Series()
        self.layers: dict[str, dict[str, Series]] = {reading: defaultdict(Series) for reading in LAYER_TRENDS}
        self.last_step = 0
        self.revision = 0  # rises when a chart may have changed
        self.line = 0  # rises when steps were undone
        self.seq = -1  # of the last event taken in
        self.caught_up = False
        self._reader = run.events()
        self._index = JournalIndex(run)
        self._lineage = Lineage()
        self._last_numbers = (0, -1)  # segment and seq
        self._unfolded = 0
        self._rate_factor = 1.0

    def read(self, deadline: float) -> None:
        """Take in what is new, until `time.monotonic()` passes the deadline."""
        while True:
            start = self._reader.offset
            batch = self._reader.read(CHUNK_BYTES)
            self._index.add(start, self._reader.offset, batch)
            for kind, run in groupby(batch, type):
                if kind is events.Scalars:
                    self._add_blocks(cast("list[events.Scalars]", list(run)))
                else:
                    for event in run:
                        self._apply(event)
            self.seq = batch[-1].seq if batch else self.seq
            self.caught_up = self._reader.offset - start < CHUNK_BYTES // 2
            if self.caught_up or time.monotonic() > deadline:
                return

    def buckets(self, name: str) -> Floats:
        return self.series[name].buckets if name in self.series else NO_BUCKETS

    def reread(self, first: float, last: float, after_seq: int = -1) -> Iterator[Numbers]:
        """The surviving events around these steps, from the journal."""
        for event in self._index.around(first, last, after_seq):
            if event.seq <= self.seq and self._lineage.survives(event.segment, event.seq):
                yield event

    def _apply(self, event: events.Event) -> None:
        self.seq = event.seq
        if isinstance(event, events.Evaluated):
            self._add_numbers(event)
            return
        self.facts.apply(event)
        match event:
            case events.Segment():
                self._open_segment(event)
            case events.Checkpoints():
                self._mark_saves(event)
            case events.Skipped() if event.cause != "overflow":
                self._mark("nan", event.step)
            case events.Spike():
                self._mark("spike", event.step)
            case events.Steered() if event.factors[-1] != self._rate_factor:
                self._rate_factor = event.factors[-1]
                self._mark("rate", event.step)
            case events.LayerStats():
                self._follow_layers(event)
            case events.Plan() | events.EpochEnded():
                self.revision += 1

    def _add_blocks(self, blocks: list[events.Scalars]) -> None:
        """Neighbours are taken in as one, which makes reading a long run several times quicker."""
        for alike in runs_of_blocks(blocks):
            for block in alike[:-1]:
                self.seconds.add(block.step, block.ended)
            self._add_numbers(as_one_block(alike))

    def _add_numbers(self, event: Numbers, from_step: int = 0) -> None:
        for name, steps, values in columns_of(event):
            if from_step:
                start = bisect_left(steps, from_step)
                steps, values = steps[start:], values[start:]
            self.series[name].extend(steps, values)
            self._unfolded += len(steps)
        if isinstance(event, events.Evaluated):
            self.evaluated.update(event.values)
        elif event.step >= from_step:
            self.seconds.add(event.step, event.ended)
        self.last_step = event.step
        self._last_numbers = (event.segment, event.seq)
        self.revision += 1
        if self._unfolded > _FOLD_AFTER_VALUES:
            self._unfolded = 0
            for series in self.series.values():
                series.fold()

    def _follow_layers(self, event: events.LayerStats) -> None:
        """A few of the layers with weights, evenly spread from the first to the last."""
        weighted = [layer for layer in event.layers if layer.weight_norm is not None]
        count = min(len(weighted), _LAYERS_FOLLOWED)
        for index in np.linspace(0, len(weighted) - 1, count).round().astype(int):
            for reading, by_layer in self.layers.items():
                if (value := getattr(weighted[index], reading)) is not None:
                    by_layer[weighted[index].name].add(event.step, value)
        self.revision += 1

    def _mark(self, kind: str, step: int) -> None:
        self.marks[kind].add(step, 1.0)
        self.revision += 1

    def _mark_saves(self, event: events.Checkpoints) -> None:
        saved = self.marks["save"].buckets[LAST]
        for step in sorted(info.step for info in event.saved):
            if step > (saved[-1] if len(saved) else 0):  # a pin sends an old checkpoint again
                self._mark("save", step)

    def _open_segment(self, segment: events.Segment) -> None:
        on_this_line = segment.parent is not None and self._lineage.survives(
            segment.parent, segment.inherited
        )
        self._lineage.add(segment)
        if self.series and not (on_this_line and self._lineage.survives(*self._last_numbers)):
            self._go_back(segment.step, shared_until=segment.step if on_this_line else 0)
        self.facts.keep_line(self._lineage)
        for group in (self.marks, *self.layers.values()):
            for series in group.values():
                series.drop_from(segment.step + 1)
        if segment.cause != "start":
            self._mark("rewind" if segment.cause in ("rewind", "rollback") else "resume", segment.step)

    def _go_back(self, step: int, shared_until: int) -> None:
        if self.last_step > shared_until:
            self.abandoned.append({name: _after(self.buckets(name), shared_until) for name in self.series})
        # A bucket that spans the cut holds values of both lines, so its steps are read again.
        everything = [self.seconds, *self.series.values()]
        stride = max(series.stride for series in everything)
        boundary = shared_until // stride * stride
        for series in everything:
            series.drop_from(boundary)
        for event in self.reread(boundary, step):
            self._add_numbers(event, boundary)
        self.last_step = step
        self.line += 1
        self.revision += 1


def _after(buckets: Floats, step: int) -> Floats:
    """A coarse copy of what follows `step`, from the point where it leaves the surviving line."""
    start = bisect_right(buckets[LAST], step)
    if start == buckets.shape[1]:
        return NO_BUCKETS
    rest = buckets[:, max(start - 1, 0) :].copy()
    return merged(rest, np.arange(len(rest[FIRST])) // np.ceil(len(rest[FIRST]) / _ABANDONED_BUCKETS))


class Detail:
    """One name between two steps, read from the journal a slice of time at once."""

    def __init__(self, history: History, name: str, first: int, last: int) -> None:
        self.stretch = (name, first, last, history.line)
        self.series = Series()
        self.complete = False
        self._history = history
        self._seq = -1
        self._events: Iterator[Numbers] | None = None

    def read(self, deadline: float) -> None:
        """Once complete, further calls add what the run has logged since."""
        name, first, last, _ = self.stretch
        self._events = self._events or self._history.reread(first, last, self._seq)
        for event in self._events:
            self._seq = event.seq
            for logged, steps, values in columns_of(event):
                if logged == name:
                    inside = slice(bisect_left(steps, first), bisect_right(steps, last))
                    self.series.extend(steps[inside], values[inside])
            if time.monotonic() > deadline:
                self.series.fold()
                return
        self._events, self.complete = None, True


def nearest_value(history: History, name: str, step: int) -> tuple[int, float] | None:
    """The logged step closest to `step`, and its value exactly as the journal has it."""
    buckets = history.buckets(name)
    if not buckets.size:
        return None
    bucket = buckets[:, np.argmin(np.maximum(buckets[FIRST] - step, step - buckets[LAST]))]
    target = min(max(step, bucket[FIRST]), bucket[LAST])
    every_step = bucket[COUNT] + bucket[NON_FINITE] > bucket[LAST] - bucket[FIRST]
    first, last = (target, target) if every_step else (bucket[FIRST], bucket[LAST])
    found = {
        int(logged_step): value
        for event in history.reread(first, last)
        for logged, steps, values in columns_of(event)
        if logged == name and steps and steps[0] <= last and steps[-1] >= first
        for logged_step, value in zip(steps, values, strict=True)
    }
    return min(found.items(), key=lambda point: abs(point[0] - step), default=None)


@dataclass(slots=True)
class _Chunk:
    start: int
    end: int
    first_step: int
    last_step: int
    last_seq: int


class JournalIndex:
    def __init__(self, run: RunReader) -> None:
        self._run = run
        self._chunks: list[_Chunk] = []

    def add(self, start: int, end: int, events: Sequence[Event]) -> None:
        numbers = [event for event in events if isinstance(event, Numbers)]
        if not numbers:
            return
        first = min(event.first_step if isinstance(event, Scalars) else event.step for event in numbers)
        last = max(event.step for event in numbers)
        if self._chunks and end - self._chunks[-1].start <= CHUNK_BYTES:
            before = self._chunks.pop()
            start, first, last = before.start, min(first, before.first_step), max(last, before.last_step)
        self._chunks.append(_Chunk(start, end, first, last, numbers[-1].seq))

    def around(self, first: float, last: float, after_seq: int = -1) -> Iterator[Numbers]:
        """The events, of every line, that may hold these steps."""
        for chunk in tuple(self._chunks):
            if chunk.last_step >= first and chunk.first_step <= last and chunk.last_seq > after_seq:
                reader = self._run.events((Scalars, Evaluated), chunk.start)
                for event in reader.read(chunk.end - chunk.start):
                    if isinstance(event, Numbers) and after_seq < event.seq <= chunk.last_seq:
                        yield event


def runs_of_blocks(blocks: Sequence[Scalars]) -> Iterator[list[Scalars]]:
    """Blocks that follow each other without a gap, and have the same names."""
    run: list[Scalars] = []
    for block in blocks:
        if run and not _continues(run[-1], block):
            yield run
            run = []
        run.append(block)
    yield run


def _continues(before: Scalars, block: Scalars) -> bool:
    has_no_gap = before.steps is None and block.steps is None and block.first_step == before.step + 1
    return has_no_gap and block.columns.keys() == before.columns.keys()


def as_one_block(run: Sequence[Scalars]) -> Scalars:
    columns: dict[str, list[float | None]] = {
        name: reduce(iadd, [block.columns[name] for block in run], []) for name in run[0].columns
    }
    return replace(run[-1], first_step=run[0].first_step, columns=columns)


def columns_of(event: Numbers) -> Iterator[tuple[str, "array[float]", "array[float]"]]:
    """Each name in an event, with its steps and values."""
    if isinstance(event, Evaluated):
        for name, value in event.values.items():
            yield name, array("d", [event.step]), array("d", [value])
        return
    steps = array("d", event.steps or np.arange(event.first_step, event.step + 1, dtype=float).tobytes())
    for name, column in event.columns.items():
        try:
            values = array("d", struct.pack(f"{len(column)}d", *column))  # the quickest way, by far
        except struct.error:  # None, where a step did not log the name
            logged = {step: entry for step, entry in zip(steps, column, strict=False) if entry is not None}
            yield name, array("d", logged), array("d", logged.values())
        else:
            if len(values) == len(steps):
                yield name, steps, values
