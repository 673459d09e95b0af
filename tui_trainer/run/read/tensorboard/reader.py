"""A TensorBoard folder as a run: its status, and its points as events with rising steps."""

import heapq
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple

from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Event, Scalars, Withdrawn
from tui_trainer.run.names import in_our_words
from tui_trainer.run.read.tensorboard.curves import Curves
from tui_trainer.run.read.tensorboard.folders import TensorBoardFolder
from tui_trainer.run.status import Status
from tui_trainer.run.text import duration

_ACTIVE_SECONDS = 180  # torch's writer may hold its events back for two minutes
_CHUNK_BYTES = 1 << 20
_BLOCK_POINTS = 4096
_POINT_BYTES = 8


class _Block(NamedTuple):
    """Some points of a curve, at their place in a made-up journal. Without any, it withdraws the name."""

    offset: int
    name: str
    points: range


class TensorBoardReader:
    """A `Link` that only reads. Its status is of what has been read so far, by `events` or `read_all`."""

    attached = read_only = True

    def __init__(self, folder: TensorBoardFolder) -> None:
        self.folder = folder
        self._curves = Curves(folder)
        self._blocks: list[_Block] = []
        self._given: dict[str, int] = {}  # how many points the blocks have of each name
        self._size = 0

    def send(self, command: Command) -> None:
        raise Refusal("TensorBoard's files can only be read")

    def status(self) -> Status:
        curves = self._curves
        metrics = {name: one.values[one.settled - 1] for name, one in curves.by_name.items() if one.settled}
        quiet = time.time() - curves.last_written
        return Status(
            name=self.folder.path.name,
            state="active" if quiet < _ACTIVE_SECONDS else "idle",  # the files do not tell if it has ended
            reason=f"TensorBoard's files, last written {duration(quiet)} ago",
            step=self._last_step(),
            lr=next((value for name, value in metrics.items() if in_our_words(name) == "lr"), None),
            metrics=metrics,
            seconds=max(curves.ended - curves.began, 0),
            alerts={str(path): f"{path.name} {words}" for path, words in curves.problems.items()},
            updated=curves.last_written,
        )

    def events(self, kinds: Iterable[type[Event]] | None = None, offset: int = 0) -> "_Stream":
        return _Stream(self, (Event,) if kinds is None else tuple(kinds), offset)

    def read_all(self) -> "TensorBoardReader":
        while self._curves.read(_CHUNK_BYTES):
            pass
        self._give_out(behind=False)
        return self

    def points(self) -> Iterator[tuple[int, str, float]]:
        """By step and then by name."""
        curves = self.read_all()._curves.by_name
        return heapq.merge(*(zip(one.steps, repeat(name), one.values) for name, one in curves.items()))

    def between(self, start: int, end: int) -> tuple[list[Event], int]:
        """The events from one offset to another, and the offset reached: `end`, unless it has caught up."""
        if end > self._size:
            behind = self._curves.read(end - start)
            self._give_out(behind)
            self._size = max(self._size, end if behind else 0)
        blocks = self._blocks[bisect_left(self._blocks, (start,)) : bisect_left(self._blocks, (end,))]
        return [event for block in blocks if (event := self._event(block))], min(end, self._size)

    def _last_step(self) -> int:
        return max((curve.last_step for curve in self._curves.by_name.values()), default=0)

    def _give_out(self, behind: bool) -> None:
        """A change to earlier steps sends a whole curve again, so while behind each waits to grow first."""
        curves, starts = self._curves.by_name, {}
        for name, curve in curves.items():
            fresh, given = len(curve.steps) - curve.settled, self._given.get(name, 0)
            if (fresh or curve.settled < given) and not (behind and fresh < curve.settled // 4):
                starts[name] = curve.settle()
        if withdrawn := {name for name, start in starts.items() if start < self._given.get(name, 0)}:
            self._blocks = [block for block in self._blocks if block.name not in withdrawn]
        last_step = self._last_step()
        for rank, name in enumerate(sorted(starts, key=lambda name: -curves[name].last_step)):
            if name in withdrawn:
                self._add_block(name, range(0))
            # A block has one time, so the curve that leads gets short ones, for the time axis.
            leads = rank == 0 and curves[name].last_step == last_step
            start, self._given[name] = starts[name], curves[name].settled
            while start < self._given[name]:
                length = min(start // 32 + 1, _BLOCK_POINTS) if leads else _BLOCK_POINTS
                self._add_block(name, range(start, min(start + length, self._given[name])))
                start += length

    def _add_block(self, name: str, points: range) -> None:
        self._blocks.append(_Block(self._size, name, points))
        self._size += _POINT_BYTES * len(points) + 1

    def _event(self, block: _Block) -> Event | None:
        curve, start, end = self._curves.by_name[block.name], block.points.start, block.points.stop
        if not block.points:
            return Withdrawn(seq=block.offset, step=self._last_step(), name=block.name)
        if end > curve.settled:
            return None  # about to be withdrawn
        return Scalars(
            seq=block.offset,
            time=curve.times[end - 1],
            first_step=curve.steps[start],
            step=curve.steps[end - 1],
            steps=curve.steps[start:end].tolist(),
            columns={block.name: list(curve.values[start:end])},
            started=curve.times[start] - self._curves.began,
            ended=curve.times[end - 1] - self._curves.began,
            epoch=0,
            samples=0,
        )


class _Stream:
    def __init__(self, reader: TensorBoardReader, kinds: tuple[type[Event], ...], offset: int) -> None:
        self._reader, self._kinds, self.offset = reader, kinds, offset

    def read(self, max_bytes: int = _CHUNK_BYTES) -> list[Event]:
        """A stretch of pictures gives no event, and only moves `offset` on: keys must not wait for it."""
        events, self.offset = self._reader.between(self.offset, self.offset + max_bytes)
        return [event for event in events if isinstance(event, self._kinds)]

    def __iter__(self) -> Iterator[Event]:
        before = -1
        while self.offset > before:
            before = self.offset
            yield from self.read()
