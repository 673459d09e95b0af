"""All the points of a TensorBoard folder, gathered from its files as they grow."""

import time
from array import array
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tui_trainer.run.read.tensorboard.folders import TensorBoardFolder
from tui_trainer.run.read.tensorboard.scalars import EventFile

_LOOK_SECONDS = 1.0  # between looks for new files
_LOOK_SHARE = 0.02  # of the time, at most: the folder may also hold a data set


class Curve:
    """One tag's points. The first `settled` have rising steps, and the rest are as they were read."""

    def __init__(self) -> None:
        self.steps, self.values, self.times = array("q"), array("d"), array("d")
        self.settled = 0

    @property
    def last_step(self) -> int:
        return self.steps[self.settled - 1] if self.settled else 0

    def settle(self) -> int:
        """Sorts by step, and keeps a step's later value. Returns how many points stay as they were."""
        kept = self.settled
        if kept and min(self.steps[kept:], default=self.last_step + 1) <= self.last_step:
            kept = 0
        fresh = np.array(self.steps[kept:])
        if (fresh[1:] <= fresh[:-1]).any():
            self._keep(kept, len(fresh) - 1 - np.unique(fresh[::-1], return_index=True)[1])
        self.settled = len(self.steps)
        return kept

    def drop_from(self, step: int) -> None:
        if self.last_step >= step:
            self.settled = 0
        self._keep(self.settled, np.flatnonzero(np.array(self.steps[self.settled :]) < step))

    def _keep(self, start: int, chosen: NDArray[np.intp]) -> None:
        for column in (self.steps, self.values, self.times):
            rest = np.array(column[start:])[chosen]
            del column[start:]
            column.frombytes(rest.tobytes())


class Curves:
    def __init__(self, folder: TensorBoardFolder) -> None:
        self.by_name: dict[str, Curve] = defaultdict(Curve)
        self.began = self.ended = 0.0  # the times of the first point and the last, by the writer's clock
        self.problems: dict[Path, str] = {}
        self._folder = folder
        self._files: dict[Path, EventFile] = {}
        self._sizes: dict[Path, int] = {}  # at which there was no more to read
        self._tags: dict[Path, dict[str, Curve]] = defaultdict(dict)  # these two by folder
        self._scalar_tags: dict[Path, set[str]] = defaultdict(set)
        self._next_look = self._written = 0.0

    @property
    def last_written(self) -> float:
        self._look()
        return self._written

    def read(self, max_bytes: int) -> bool:
        """About this much of each folder's files, so that all curves grow together. True if there is more."""
        self._look()
        behind: set[Path] = set()
        for path, file in self._files.items():
            if path.parent not in behind and self._read_file(file, max_bytes):
                behind.add(path.parent)
        return bool(behind)

    def _look(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        sizes = {}
        for path in self._folder.files():
            try:
                sizes[path], self._written = (stat := path.stat()).st_size, max(self._written, stat.st_mtime)
            except OSError:
                continue
        if any(sizes.get(path, 0) < file.offset for path, file in self._files.items()):
            # Deleted or overwritten, as scripts do before they start again.
            self._files, self._sizes, self.problems, self.began, self.ended = {}, {}, {}, 0.0, 0.0
            for curve in self.by_name.values():
                curve.drop_from(-(2**63))
        self._files = {
            path: self._files.get(path) or EventFile(path, self._scalar_tags[path.parent]) for path in sizes
        }
        self._next_look = now + max(_LOOK_SECONDS, (time.monotonic() - now) / _LOOK_SHARE)

    def _read_file(self, file: EventFile, max_bytes: int) -> bool:
        path, start = file.path, file.offset
        try:
            if (size := path.stat().st_size) == self._sizes.get(path):
                return False
            self._add_points(file, max_bytes)
        except OSError as error:
            self.problems[path] = f"cannot be read: {error.strerror}"
            return False
        self.problems.pop(path, None)
        if file.damaged:
            self.problems[path] = "is damaged: what cannot be read of it is left out"
        if file.offset == start or file.offset >= size:
            self._sizes[path] = size
        return file.offset > start and size - start > max_bytes

    def _add_points(self, file: EventFile, max_bytes: int) -> None:
        tags = self._tags[part := file.path.parent]
        for tag, step, value, when in file.points(max_bytes):
            if tag is None:
                for one in tags.values():
                    one.drop_from(step)
                continue
            if (curve := tags.get(tag)) is None:
                curve = tags[tag] = self.by_name[self._folder.name_of(part, tag)]
            curve.steps.append(step)
            curve.values.append(value)
            curve.times.append(when)
            if when > self.ended:
                self.ended = when
            if not 0 < self.began <= when:
                self.began = when
