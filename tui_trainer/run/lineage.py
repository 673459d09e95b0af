"""Which events still count after crashes and rewinds."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from tui_trainer.run.events import Event, Segment
from tui_trainer.run.journal import JournalReader, read_events


class Lineage:
    """The tree of segments, and the surviving line from the newest one back to the start."""

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self.segments = {segment.segment: segment for segment in segments}
        self._cuts = self._trace()

    def add(self, segment: Segment) -> None:
        self.segments[segment.segment] = segment
        self._cuts = self._trace()

    def survives(self, segment: int, seq: int) -> bool:
        return seq <= self._cuts.get(segment, -1)

    def _trace(self) -> dict[int, float]:
        cuts: dict[int, float] = {0: math.inf}  # what is said before the first segment belongs to all
        number: int | None = max(self.segments, default=None)
        cut = math.inf
        while number is not None and number not in cuts:
            cuts[number] = cut
            segment = self.segments.get(number)
            number, cut = (segment.parent, segment.inherited) if segment else (None, 0)
        return cuts


def surviving_events(
    journal: Path, kinds: Iterable[type[Event]] | None = None, until: int | None = None
) -> Iterator[Event]:
    """The events of the surviving line in order, as it stood at the event numbered `until`."""
    last = math.inf if until is None else until
    lineage = Lineage(segment for segment in read_events(journal, Segment) if segment.seq <= last)
    for event in JournalReader(journal, kinds):
        if event.seq > last:
            return
        if lineage.survives(event.segment, event.seq):
            yield event
