"""What the loop asks of a source of batches."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from tui_trainer.engine.data.collating import Size

Gather = Callable[[Any], list[Any]]


class Draw(NamedTuple):
    """One rank's part of a batch."""

    batch: Any
    indices: Sequence[int] | None  # into the data set; None for a stream
    padding: bool = False  # this rank's share was empty, so it got another's, which must not count
    size: Size | None = None


@dataclass(frozen=True, kw_only=True)
class Loading:
    key: str  # of the config, such as `data.val`
    seed: int
    batch_size: int | None
    shuffle: bool = False
    drop_last: bool = False
    repeat: bool = False  # every pass is the same, as in evaluation
    max_batches: int | None = None
    is_preview: bool = False
    collate: Callable[..., Any] | None = None
    sampler: Any = None
    batch_sampler: Any = None
    workers: int = 0
    pin_memory: bool = False
    rank: int = 0
    ranks: int = 1

    def of_first_batch(self) -> "Loading":
        """By a worker if there are any: they would all share a file that was opened in this process."""
        return replace(self, max_batches=1, workers=min(1, self.workers), repeat=True, is_preview=True)


class Feed(ABC):
    """Hands out a data set's batches, pass after pass. Prefetching never moves its position."""

    def __init__(self, dataset: Any, loading: Loading, gather: Gather | None = None) -> None:
        """With `gather`, the ranks compare their data at the first draw."""
        self._gather = gather if loading.ranks > 1 else None
        self.dataset = dataset
        self.loading = loading

    @property
    def has_own_batches(self) -> bool:
        """Whether something other than `batch_size` forms them."""
        loading = self.loading
        return (
            loading.batch_size is None
            or loading.batch_sampler is not None
            or isinstance(self.dataset, DataLoader)
        )

    @abstractmethod
    def batches_per_pass(self) -> int | None: ...

    @property
    @abstractmethod
    def pass_is_over(self) -> bool:
        """A stream learns this only when `draw` finds it empty."""

    def draw(self) -> Draw | None:
        """The next batch of this pass. None when the pass is over."""
        try:
            return self._draw()
        except StopIteration as stop:  # a loop over the batches would take it for their end
            raise RuntimeError(f"{self.loading.key} raised StopIteration") from stop

    @abstractmethod
    def _draw(self) -> Draw | None: ...

    def _differs_by_rank(self, fingerprint: Callable[[], Any]) -> bool:
        """Each rank takes its part of the same data, so data that is split by rank would be split twice."""
        gather, self._gather = self._gather, None
        return gather is not None and len(set(gather(fingerprint()))) > 1

    @abstractmethod
    def first_only(self) -> "Feed":
        """A new feed of the same data set's first batch alone, which does not move this one."""

    def preview(self) -> "Feed":
        """Likewise, but this feed closes it, and may keep it for the next time."""
        return self.first_only()

    @abstractmethod
    def next_pass(self) -> None: ...

    @abstractmethod
    def data_changed(self) -> None:
        """Drop what was prefetched. A new length takes effect with the next pass."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """End the loader workers. They start again when next needed."""


def to_its_end(items: Iterator[Any]) -> Iterator[Any]:
    """Python also ends `map(function, ...)` and the like at a StopIteration from inside the function."""
    try:
        while True:
            yield next(items)
    except StopIteration as stop:
        calls = [frame.f_code.co_name for frame, _ in traceback.walk_tb(stop.__traceback__)][1:]
        if calls and not any("next" in name for name in calls):
            raise RuntimeError(f"{calls[-1]} raised StopIteration") from stop
