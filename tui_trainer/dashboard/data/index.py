"""Where in the journal the steps are, so that any stretch can be read again at full detail."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np
from msgspec.structs import replace

from tui_trainer.run.events import Evaluated, Event, Scalars
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader

CHUNK_BYTES = 1 << 17

Numbers = Scalars | Evaluated


@dataclass(slots=True)
class _Chunk:
    start: int
    end: int
    first_step: int
    last_step: int
    last_seq: int


class JournalIndex:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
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
                reader = JournalReader(self._folder, (Scalars, Evaluated), chunk.start)
                for event in reader.read(chunk.end - chunk.start):
                    if isinstance(event, Numbers) and after_seq < event.seq <= chunk.last_seq:
                        yield event


def runs_of_blocks(blocks: Sequence[Scalars]) -> Iterator[list[Scalars]]:
    """Blocks that follow each other without a gap, and have the same names."""
    run: list[Scalars] = []
    for block in blocks:
        if run and (block.first_step != run[-1].step + 1 or block.columns.keys() != run[-1].columns.keys()):
            yield run
            run = []
        run.append(block)
    yield run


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
    steps = array("d", np.arange(event.first_step, event.step + 1, dtype=float).tobytes())
    for name, column in event.columns.items():
        try:
            values = array("d", struct.pack(f"{len(column)}d", *column))  # the quickest way, by far
        except struct.error:  # None, where a step did not log the name
            logged = {step: entry for step, entry in zip(steps, column, strict=False) if entry is not None}
            yield name, array("d", logged), array("d", logged.values())
        else:
            if len(values) == len(steps):
                yield name, steps, values
