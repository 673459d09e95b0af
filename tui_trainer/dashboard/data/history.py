"""A run's journal, folded as it grows: the curves of the surviving line, and what rewinds left behind."""

import struct
import time
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby
from operator import iadd
from typing import NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from tui_trainer.dashboard.data.facts import Facts
from tui_trainer.dashboard.data.series import COUNT, FIRST, LAST, NO_BUCKETS, Floats, Series, merged
from tui_trainer.run import events
from tui_trainer.run.events import Evaluated, Event, Scalars
from tui_trainer.run.journal import Lineage
from tui_trainer.run.names import in_our_words
from tui_trainer.run.read.reader import RunReader

LAYER_TRENDS = {"grad_norm": "gradient", "update_ratio": "update ratio"}

_FOLD_AFTER_VALUES = 100_000  # of all series together: folding each as it grows takes twice as long
_ABANDONED_LINES = 6
_ABANDONED_BUCKETS = 256
_LAYERS_FOLLOWED = 4
_CHUNK_BYTES = 1 << 17

Numbers = Scalars | Evaluated
_NUMBERS = (Scalars, Evaluated)
_UNCHARTED = (events.System, events.Timing, events.Ranks)  # they also come during a pause
Points = tuple["array[float]", "array[float]"]  # steps, and their values


class _Chunk(NamedTuple):
    """A stretch of the journal's bytes, and the steps that it holds."""

    start: int
    end: int
    first_step: int
    last_step: int
    last_seq: int


class SampleRound(NamedTuple):
    """The samples of one step, or one image. They stay in the journal until they are looked at."""

    step: int
    offset: int  # at or before the first
    place: tuple[int, int]  # the segment and seq of the first
    last_seq: int


class History:
    def __init__(self, run: RunReader) -> None:
        self.facts = Facts()
        self.foreign = run.folder.foreign  # then names are spelled in any way, and each counts its own steps
        self.series: dict[str, Series] = defaultdict(Series)
        self.evaluated: set[str] = set()  # the names that evaluations log, as against steps
        self.abandoned: deque[dict[str, Floats]] = deque(maxlen=_ABANDONED_LINES)
        self.marks: dict[str, Series] = defaultdict(Series)
        self.seconds = Series()
        self.layers: dict[str, dict[str, Series]] = {reading: defaultdict(Series) for reading in LAYER_TRENDS}
        self.rounds: list[SampleRound] = []
        self.images: dict[str, list[SampleRound]] = defaultdict(list)  # by name
        self.last_step = 0
        self.revision = 0  # rises when a chart may have changed
        self.line = 0  # rises when steps were undone
        self.caught_up = False
        self._run, self._reader = run, run.events()
        self._chunks: list[_Chunk] = []
        self._lineage = Lineage()
        self._last_numbers = (0, -1)  # segment and seq
        self._unfolded = 0
        self._rate_factors: dict[str, float] = {}  # by turn, where they are not 1

    def read(self, deadline: float) -> bool:
        """Take in what is new, until `time.monotonic()` passes the deadline. True if there is more."""
        while True:
            start = self._reader.offset
            batch = self._reader.read(_CHUNK_BYTES)
            self._index(start, self._reader.offset, [event for event in batch if isinstance(event, Numbers)])
            for kind, run in groupby(batch, type):
                if kind is Scalars:
                    self._add_blocks(cast(Iterator[Scalars], run))
                else:
                    for event in run:
                        self._apply(event, start)
            self.caught_up = self._reader.offset - start < _CHUNK_BYTES // 2
            if self.caught_up or time.monotonic() > deadline:
                return not self.caught_up

    def buckets(self, name: str) -> Floats:
        return self.series[name].buckets if name in self.series else NO_BUCKETS

    def meaning(self, name: str) -> str:
        launched = self.facts.latest(events.Launched)
        return in_our_words(name) if self.foreign or (launched and launched.watched) else name

    def own_name(self, name: str) -> str | None:
        """What this run calls the scalar that another calls `name`. Of several, the one with most steps."""
        if name in self.series:
            return name
        alike = (own for own in self.series if self.meaning(own) == in_our_words(name))
        return max(alike, key=self.end_of, default=None)

    def end_of(self, *names: str) -> int:
        """The step that a chart of these names goes up to."""
        if not (self.foreign and names):
            return self.last_step
        return int(max(self.buckets(name)[LAST].max(initial=0) for name in names))

    def _index(self, start: int, end: int, numbers: list[Numbers]) -> None:
        if not numbers:
            return
        first = min(event.first_step if isinstance(event, Scalars) else event.step for event in numbers)
        last = max(event.step for event in numbers)
        if self._chunks and end - self._chunks[-1].start <= _CHUNK_BYTES:
            before = self._chunks.pop()
            start, first, last = before.start, min(first, before.first_step), max(last, before.last_step)
        self._chunks.append(_Chunk(start, end, first, last, numbers[-1].seq))

    def reread(self, first: float, last: float, after: int = -1, before: float = np.inf) -> Iterator[Numbers]:
        """The surviving events around these steps, from the journal. `after` and `before` are seqs."""
        for chunk in tuple(self._chunks):
            if chunk.last_step >= first and chunk.first_step <= last and chunk.last_seq > after:
                for event in self._run.events(_NUMBERS, chunk.start).read(chunk.end - chunk.start):
                    is_wanted = after < event.seq < min(chunk.last_seq + 1, before)
                    if is_wanted and self._lineage.survives(event.segment, event.seq):
                        yield cast(Numbers, event)

    def samples(self, wanted: SampleRound) -> list[events.Sample]:
        found: dict[str, events.Sample] = {}
        for event in cast(Iterator[events.Sample], self._run.events([events.Sample], wanted.offset)):
            if event.step == wanted.step and self._lineage.survives(event.segment, event.seq):
                found[event.name] = event
            if event.seq >= wanted.last_seq:
                break
        return list(found.values())

    def image(self, wanted: SampleRound) -> events.Image | None:
        found = cast(Iterator[events.Image], self._run.events([events.Image], wanted.offset))
        return next((event for event in found if event.seq == wanted.last_seq), None)

    def _apply(self, event: Event, offset: int) -> None:
        self.facts.apply(event)
        if not isinstance(event, _UNCHARTED):
            self.revision += 1
        match event:
            case Evaluated():
                self._add_numbers(event)
            case events.Segment():
                self._open_segment(event)
            case events.Withdrawn():
                self.series.pop(event.name, None)
                self.seconds.drop_from(event.step + 1)
                self.last_step = min(self.last_step, event.step)
                self.line += 1
            case events.Checkpoints():
                marked = self.marks["save"].buckets[LAST].max(initial=0)  # a pin sends an old one again
                for step in sorted(info.step for info in event.saved if info.step > marked):
                    self.marks["save"].add(step, 1)
            case events.Skipped() if event.cause != "overflow":
                self.marks["nan"].add(event.step, 1)
            case events.NonFinite():
                self.marks["nan"].add(event.step, 1)
            case events.Spike():
                self.marks["spike"].add(event.step, 1)
            case events.Steered():
                rates = event.turns.items() or [("", event)]
                factors = {name: rate.factors[-1] for name, rate in rates if rate.factors[-1] != 1}
                if factors != self._rate_factors:
                    self._rate_factors = factors
                    self.marks["rate"].add(event.step, 1)
            case events.Image():
                if (listed := self.images[event.name]) and listed[-1].step == event.step:
                    listed.pop()
                listed.append(SampleRound(event.step, offset, (event.segment, event.seq), event.seq))
            case events.Sample():
                if not self.rounds or self.rounds[-1].step != event.step:
                    self.rounds.append(SampleRound(event.step, offset, (event.segment, event.seq), 0))
                self.rounds[-1] = self.rounds[-1]._replace(last_seq=event.seq)
            case events.LayerStats():
                self._follow_layers(event)

    def _add_blocks(self, blocks: Iterator[Scalars]) -> None:
        """Neighbours are taken in as one, which makes reading a long run several times quicker."""
        alike = [next(blocks)]
        for block in blocks:
            if _continues(alike[-1], block):
                self.seconds.add(alike[-1].step, alike[-1].ended)
                alike.append(block)
            else:
                self._add_numbers(_as_one_block(alike))
                alike = [block]
        self._add_numbers(_as_one_block(alike))

    def _add_numbers(self, event: Numbers, from_step: int = 0) -> None:
        for name, (steps, values) in (columns := _columns_of(event)).items():
            if from_step:
                start = bisect_left(steps, from_step)
                steps, values = steps[start:], values[start:]
            self.series[name].extend(steps, values)
            self._unfolded += len(steps)
        if isinstance(event, Evaluated):
            self.evaluated.update(event.values)
        elif event.step >= (self.last_step if self.foreign else from_step):
            self.seconds.add(event.step, event.ended)
        if self.foreign:
            self.evaluated.update(
                name for name in columns if in_our_words(name).startswith(("val/", "test/"))
            )
        self.last_step = max(event.step, self.last_step)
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

    def _open_segment(self, segment: events.Segment) -> None:
        parent = segment.parent
        on_this_line = parent is not None and self._lineage.survives(parent, segment.inherited)
        self._lineage.add(segment)
        if self.series and not (on_this_line and self._lineage.survives(*self._last_numbers)):
            self._go_back(segment, shared_until=segment.step if on_this_line else 0)
        shown = set(self.facts.pictures)
        self.facts.keep_line(self._lineage)
        for name, listed in self.images.items():
            listed[:] = [one for one in listed if self._lineage.survives(*one.place)]
            if listed and name in shown - self.facts.pictures.keys() and (image := self.image(listed[-1])):
                self.facts.pictures[name] = image
        self.rounds = [one for one in self.rounds if self._lineage.survives(*one.place)]
        for group in (self.marks, *self.layers.values()):
            for series in group.values():
                series.drop_from(segment.step + 1)
        if segment.cause != "start":
            self.marks["rewind" if segment.cause in ("rewind", "rollback") else "resume"].add(segment.step, 1)

    def _go_back(self, segment: events.Segment, shared_until: int) -> None:
        if self.last_step > shared_until:
            self.abandoned.append({name: _after(self.buckets(name), shared_until) for name in self.series})
        # A bucket that spans the cut holds values of both lines, so its steps are read again.
        everything = [self.seconds, *self.series.values()]
        stride = max(series.stride for series in everything)
        boundary = shared_until // stride * stride
        for series in everything:
            series.drop_from(boundary)
        for event in self.reread(boundary, segment.step, before=segment.seq):
            self._add_numbers(event, boundary)
        self.last_step = segment.step
        self.line += 1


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

    def read(self, deadline: float) -> bool:
        """True when it has just become complete. Further calls add what the run has logged since."""
        name, first, last, _ = self.stretch
        self._events = self._events or self._history.reread(first, last, self._seq)
        for event in self._events:
            self._seq = event.seq
            self.series.extend(*_between(event, name, first, last))
            if time.monotonic() > deadline:
                self.series.fold()
                return False
        was_complete, self.complete, self._events = self.complete, True, None
        return not was_complete


def nearest_value(history: History, name: str, step: int) -> tuple[int, float] | None:
    """The logged step closest to `step`, and its value exactly as the journal has it."""
    buckets = history.buckets(name)
    if not buckets.size:
        return None
    bucket = buckets[:, np.argmin(np.maximum(buckets[FIRST] - step, step - buckets[LAST]))]
    target = min(max(step, bucket[FIRST]), bucket[LAST])
    every_step = bucket[COUNT:].sum() > bucket[LAST] - bucket[FIRST]  # finite or not
    first, last = (target, target) if every_step else (bucket[FIRST], bucket[LAST])
    found: dict[float, float] = {}
    for event in history.reread(first, last):
        found.update(zip(*_between(event, name, first, last), strict=True))
    nearest = min(found, key=lambda logged: abs(logged - step), default=None)
    return None if nearest is None else (int(nearest), found[nearest])


def _between(event: Numbers, name: str, first: float, last: float) -> Points:
    steps, values = _columns_of(event).get(name, (array("d"), array("d")))
    inside = slice(bisect_left(steps, first), bisect_right(steps, last))
    return steps[inside], values[inside]


def _continues(before: Scalars, block: Scalars) -> bool:
    has_no_gap = before.steps is None and block.steps is None and block.first_step == before.step + 1
    return has_no_gap and block.columns.keys() == before.columns.keys()


def _as_one_block(run: Sequence[Scalars]) -> Scalars:
    columns: dict[str, list[float | None]] = {
        name: reduce(iadd, [block.columns[name] for block in run], []) for name in run[0].columns
    }
    return replace(run[-1], first_step=run[0].first_step, columns=columns)


def _columns_of(event: Numbers) -> dict[str, Points]:
    if isinstance(event, Evaluated):
        return {name: (array("d", [event.step]), array("d", [value])) for name, value in event.values.items()}
    steps = array("d", event.steps or np.arange(event.first_step, event.step + 1, dtype=float).tobytes())
    columns = {}
    for name, column in event.columns.items():
        try:
            columns[name] = steps, array("d", struct.pack(f"{len(steps)}d", *column))  # by far the quickest
        except struct.error:  # None, where a step did not log the name
            logged = {step: entry for step, entry in zip(steps, column, strict=False) if entry is not None}
            columns[name] = array("d", logged), array("d", logged.values())
    return columns
