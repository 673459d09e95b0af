"""Where in the journal the steps are, so that any stretch can be read again at full detail."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from tui_trainer.run.events import Evaluated, Event, Scalars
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
    def __init__(self, journal: Path) -> None:
        self._journal = journal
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
                reader = JournalReader(self._journal, (Scalars, Evaluated), chunk.start)
                for event in reader.read(chunk.end - chunk.start):
                    if isinstance(event, Numbers) and after_seq < event.seq <= chunk.last_seq:
                        yield event


def columns_of(event: Numbers) -> Iterator[tuple[str, "array[float]", "array[float]"]]:
    """Each name in an event, with its steps and values."""
    if isinstance(event, Evaluated):
        for name, value in event.values.items():
            yield name, array("d", [event.step]), array("d", [value])
        return
    steps = array("d", range(event.first_step, event.step + 1))
    for name, column in event.columns.items():
        try:
            values = array("d", cast("list[float]", column))  # quicker than looking for None
        except TypeError:
            logged = {step: entry for step, entry in zip(steps, column, strict=False) if entry is not None}
            yield name, array("d", logged), array("d", logged.values())
        else:
            if len(values) == len(steps):
                yield name, steps, values
