"""The batches of one step."""

import time
from collections.abc import Iterator

from tui_trainer.engine.data.feed import Draw, Feed
from tui_trainer.errors import Refusal


class Window:
    """Draws each batch one ahead of its use, so that the last is known as such while loading overlaps."""

    __slots__ = ("_cycle", "_feed", "_size", "draws", "waited")

    def __init__(self, feed: Feed, size: int, *, cycle: bool) -> None:
        """Without `cycle`, it ends with the pass, and is empty if a stream turns out to be over."""
        self._feed, self._size, self._cycle = feed, size, cycle
        self.draws: list[Draw] = []
        self.waited = 0.0  # seconds
        self._draw()

    def __iter__(self) -> Iterator[tuple[int, Draw, bool]]:
        """Each batch with its place, and whether it is the last."""
        index = 0
        while index < len(self.draws):
            if len(self.draws) == index + 1 < self._size:
                self._draw()
            yield index, self.draws[index], len(self.draws) == index + 1
            index += 1

    def _draw(self) -> None:
        began = time.perf_counter()
        draw = self._feed.draw()
        if draw is None and self._cycle:
            self._feed.next_pass()
            if (draw := self._feed.draw()) is None:
                raise Refusal("data.train: the data set gives no batch")
        if draw is not None:
            self.draws.append(draw)
        self.waited += time.perf_counter() - began
