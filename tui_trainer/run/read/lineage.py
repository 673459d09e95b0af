"""Which events still count after crashes and rewinds."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from tui_trainer.run.events import Event, Segment
from tui_trainer.run.journal import JournalReader
from tui_trainer.run.read.reader import RunReader

Point = tuple[int | None, float]  # a segment, and the last of its events that counts


class Lineage:
    """The tree of segments, and the line back to the start from the newest one, or from `below`."""

    def __init__(self, segments: Iterable[Segment] = (), below: Point | None = None) -> None:
        self.segments = {segment.segment: segment for segment in segments}
        self._cuts = self._trace(below)

    def add(self, segment: Segment) -> None:
        self.segments[segment.segment] = segment
        self._cuts = self._trace(None)

    def survives(self, segment: int, seq: int) -> bool:
        # A journal that was emptied under its writer has lost the start of its only segment.
        return seq <= self._cuts.get(segment, -1 if len(self._cuts) > 1 or self.segments else math.inf)

    def _trace(self, below: Point | None) -> dict[int, float]:
        cuts: dict[int, float] = {0: math.inf}  # what is said before the first segment belongs to all
        number, cut = below or (max(self.segments, default=None), math.inf)
        while number is not None and number not in cuts:
            cuts[number] = cut
            segment = self.segments.get(number)
            number, cut = (segment.parent, segment.inherited) if segment else (None, 0)
        return cuts


def surviving_events(
    run: Path | RunReader, kinds: Iterable[type[Event]] | None = None, below: Point | None = None
) -> Iterator[Event]:
    """The events of the surviving line in order, or of the line that ends at `below`. A path is a journal."""
    events = partial(JournalReader, run) if isinstance(run, Path) else run.events
    lineage = Lineage((event for event in events([Segment]) if isinstance(event, Segment)), below)
    return (event for event in events(kinds) if lineage.survives(event.segment, event.seq))
