"""A run's journal, folded as it grows: the curves of the surviving line, and what rewinds left behind."""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import groupby
from typing import cast

import numpy as np

from tui_trainer.dashboard.data.blocks import Numbers, as_one_block, columns_of, continues
from tui_trainer.dashboard.data.facts import Facts
from tui_trainer.dashboard.data.series import FIRST, LAST, NO_BUCKETS, Floats, Series, merged
from tui_trainer.dashboard.data.summary import Chunk, SampleRound, Summary, compare_with_journal, read_summary
from tui_trainer.run import events
from tui_trainer.run.events import Evaluated, Event, Scalars
from tui_trainer.run.journal import CheckedReader, Lineage
from tui_trainer.run.names import in_our_words
from tui_trainer.run.read.reader import EventStream, RunReader

LAYER_TRENDS = {"grad_norm": "gradient", "update_ratio": "update ratio"}

_FOLD_AFTER_VALUES = 100_000  # of all series together: folding each as it grows takes twice as long
_ABANDONED_LINES = 6
_ABANDONED_BUCKETS = 256
_LAYERS_FOLLOWED = 4
_CHUNK_BYTES = 1 << 17

_NUMBERS = (Scalars, Evaluated)
_UNCHARTED = (events.System, events.Timing, events.Ranks)  # they also come during a pause


class History:
    def __init__(self, run: RunReader) -> None:
        self.foreign = run.folder.foreign  # then names are spelled in any way, and each counts its own steps
        self.revision = 0  # rises when a chart may have changed
        self.line = 0  # rises when steps were undone
        self.summary_holds: Future[bool] | None = None  # if it began with one
        self._run = run
        self._clear()
        if not self.foreign and (summary := read_summary(run.folder)):
            self._restore(summary)
            self.summary_holds = compare_with_journal(run.folder, summary)

    def _clear(self) -> None:
        self.facts = Facts()
        self.series: dict[str, Series] = defaultdict(Series)
        self.evaluated: set[str] = set()  # the names that evaluations log, as against steps
        self.abandoned: deque[dict[str, Floats]] = deque(maxlen=_ABANDONED_LINES)
        self.marks: dict[str, Series] = defaultdict(Series)
        self.seconds = Series()
        self.layers: dict[str, dict[str, Series]] = {reading: defaultdict(Series) for reading in LAYER_TRENDS}
        self.rounds: list[SampleRound] = []
        self.images: dict[str, list[SampleRound]] = defaultdict(list)  # by name
        self.last_step = 0
        self.caught_up = False
        self._reader: EventStream = self._run.events() if self.foreign else CheckedReader(self._run.folder)
        self._chunks: list[Chunk] = []
        self._lineage = Lineage()
        self._last_numbers = (0, -1)  # segment and seq
        self._unfolded = 0
        self._rate_factors: dict[str, float] = {}  # by turn, where they are not 1

    def summary(self) -> Summary:
        assert isinstance(self._reader, CheckedReader)
        return Summary(
            offset=self._reader.offset,
            checksum=self._reader.checksum,
            facts=self.facts.saved(),
            series=self.series,
            evaluated=self.evaluated,
            abandoned=[{name: Series(one) for name, one in line.items()} for line in self.abandoned],
            marks=self.marks,
            seconds=self.seconds,
            layers=self.layers,
            rounds=self.rounds,
            images=self.images,
            last_step=self.last_step,
            chunks=self._chunks,
            segments=list(self._lineage.segments.values()),
            last_numbers=self._last_numbers,
            rate_factors=self._rate_factors,
        )

    def _restore(self, saved: Summary) -> None:
        self._reader = CheckedReader(self._run.folder, saved.offset, saved.checksum)
        self.facts.restore(saved.facts)
        self.series |= saved.series
        self.marks |= saved.marks
        self.images |= saved.images
        self.abandoned += ({name: one.buckets for name, one in line.items()} for line in saved.abandoned)
        for reading, by_layer in self.layers.items():
            by_layer |= saved.layers.get(reading, {})
        self.evaluated, self.seconds, self.rounds = saved.evaluated, saved.seconds, saved.rounds
        self.last_step, self._last_numbers = saved.last_step, saved.last_numbers
        self._chunks, self._lineage = saved.chunks, Lineage(saved.segments)
        self._rate_factors = saved.rate_factors

    def read(self, deadline: float) -> bool:
        """Take in what is new, until `time.monotonic()` passes the deadline. True if there is more."""
        if self.summary_holds and self.summary_holds.done() and not self.summary_holds.result():
            self.summary_holds, self.revision, self.line = None, self.revision + 1, self.line + 1
            self._clear()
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

    @property
    def in_doubt(self) -> bool:
        """While its summary may yet prove wrong. Only a further `read` would put that right."""
        return (holds := self.summary_holds) is not None and not (holds.done() and holds.result())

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
        self._chunks.append(Chunk(start, end, first, last, numbers[-1].seq))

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
            if continues(alike[-1], block):
                self.seconds.add(alike[-1].step, alike[-1].ended)
                alike.append(block)
            else:
                self._add_numbers(as_one_block(alike))
                alike = [block]
        self._add_numbers(as_one_block(alike))

    def _add_numbers(self, event: Numbers, from_step: int = 0) -> None:
        for name, (steps, values) in (columns := columns_of(event)).items():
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
