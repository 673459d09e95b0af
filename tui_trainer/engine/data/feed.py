"""What the loop asks of a source of batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader


class Draw(NamedTuple):
    """One rank's part of a batch."""

    batch: Any
    indices: Sequence[int] | None  # into the data set; None for a stream
    padding: bool = False  # this rank's share was empty, so it got another's, which must not count


@dataclass(frozen=True, kw_only=True)
class Loading:
    key: str  # of the config, such as `data.val`
    seed: int
    batch_size: int | None
    shuffle: bool = False
    drop_last: bool = False
    repeat: bool = False  # every pass is the same, as in evaluation
    max_batches: int | None = None
    collate: Callable[..., Any] | None = None
    sampler: Any = None
    batch_sampler: Any = None
    workers: int = 0
    pin_memory: bool = False
    rank: int = 0
    ranks: int = 1


class Feed(ABC):
    """Hands out a data set's batches, pass after pass. Prefetching never moves its position."""

    def __init__(self, dataset: Any, loading: Loading) -> None:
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

    @abstractmethod
    def draw(self) -> Draw | None:
        """The next batch of this pass. None when the pass is over."""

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
