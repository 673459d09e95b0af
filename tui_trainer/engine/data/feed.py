"""What the loop asks of a source of batches, and how many samples a batch holds."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader

from tui_trainer.engine.compute.seeding import keeping_host_generators
from tui_trainer.engine.timing import Timer
from tui_trainer.errors import Refusal
from tui_trainer.nested import is_graph, items_of, leaves, named_tensors


class Size(NamedTuple):
    samples: int
    is_clear: bool = True


class Draw(NamedTuple):
    """One rank's part of a batch."""

    batch: Any
    size: Size | None = None
    indices: Sequence[int] | None = None  # into the data set; None for a stream
    padding: bool = False  # this rank's share was empty, so it got another's, which must not count


def collate_and_size(collate: Callable[[Any], Any], items: Any, *, of_samples: bool) -> Draw:
    """Only here can a batch be compared with its samples. Without `of_samples`, the data set formed it."""
    samples = list(items) if of_samples and isinstance(items, list) else ()
    try:
        batch = collate(items)
    except StopIteration as stop:
        raise RuntimeError("the collate function raised StopIteration") from stop
    return Draw(batch, size_of(batch, samples))


def size_of(batch: Any, samples: Sequence[Any] = ()) -> Size:
    """The first tensor's first dimension, unless the samples come as a list, as graphs or sequence-first."""
    if (found := _first(batch)) is None:
        return Size(len(samples) or 1, is_clear=bool(samples) or is_graph(batch))
    first, lists = found
    if not isinstance(first, Tensor):
        return Size(int(first.batch_sizes[0]) if isinstance(first, PackedSequence) else first.num_graphs)
    rows, count = first.shape[0], len(samples)
    if rows == count:
        return Size(rows)
    if not samples:
        return _by_shapes(batch, first)
    is_listed = any(len(items) == count and _are_alike(items) for items in lists)
    if _joins(first, samples) and not (is_listed and count == 1):
        return Size(rows, is_clear=_first_dimensions(batch) == {rows})
    if is_listed or first.shape[1:2] == (count,):
        return Size(count)
    guess = _by_shapes(batch, first).samples
    return Size(guess, is_clear=guess != rows)


def _first(value: Any) -> tuple[Any, list[Sequence[Any]]] | None:
    """The first thing that has a number of rows, and the lists that lead to it."""
    if isinstance(value, Tensor):
        return (value, []) if value.ndim else None
    if isinstance(value, PackedSequence) or is_graph(value):
        return (value, []) if hasattr(value, "batch_sizes") or hasattr(value, "num_graphs") else None
    for item in (items_of(value) or {}).values():
        if (found := _first(item)) is not None:
            return found[0], [value, *found[1]] if type(value) in (list, tuple) else found[1]
    return None


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _are_alike(items: Sequence[Any]) -> bool:
    return len({(type(item), getattr(item, "ndim", 0), getattr(item, "dtype", 0)) for item in items}) == 1


def _joins(tensor: Tensor, samples: Sequence[Any]) -> bool:
    """Whether its rows are the samples or their rows, as after dropping, repeating or concatenating some."""
    arrays = ((leaf for _, leaf in leaves(sample) if _is_array(leaf)) for sample in samples)
    shapes = [tuple(first.shape) for each in arrays if (first := next(each, None)) is not None]
    is_stacked = set(shapes) == {tensor.shape[1:]}
    is_concatenated = bool(shapes) and tensor.shape == (sum(shape[0] for shape in shapes), *shapes[0][1:])
    return is_stacked or is_concatenated


def _by_shapes(batch: Any, first: Tensor) -> Size:
    """Without the samples, only what the batch's own parts agree on can tell."""
    rows, dimensions = first.shape[0], _first_dimensions(batch)
    fields = (items_of(batch) or {}).values()
    lengths = {len(field) for field in fields if type(field) in (list, tuple) or _is_array(field)}
    common = lengths.pop() if len(lengths) == 1 else rows
    if dimensions == {rows}:
        return Size(rows, is_clear=common == rows)
    if common != rows and len(fields) > 1:
        return Size(common)
    if first.ndim > 1 and dimensions == {rows, columns := first.shape[1]}:
        shapes = (tensor.shape for _, tensor in named_tensors(batch) if tensor.ndim)
        if all(columns in shape[:2] for shape in shapes):
            return Size(columns)
    return Size(rows, is_clear=False)


def _first_dimensions(batch: Any) -> set[int]:
    return {tensor.shape[0] for _, tensor in named_tensors(batch) if tensor.ndim}


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    key: str  # of the config, such as `data.val`
    seed: int
    batch_size: int | None
    shuffle: bool = False
    drop_last: bool = False
    repeat: bool = False  # every pass is the first again, as in evaluation
    max_batches: int | None = None
    is_preview: bool = False
    collate: Callable[..., Any] | None = None
    sampler: Any = None
    batch_sampler: Any = None
    workers: int = 0
    pin_memory: bool = False  # what workers send
    device: torch.device | None = None  # an accelerator, on which a fetch may draw random numbers
    rank: int = 0
    ranks: int = 1


@dataclass(eq=False)
class Feed(ABC):
    """Hands out a data set's batches, pass after pass. Prefetching never moves its position."""

    _MOVING: ClassVar[tuple[str, ...]]  # the attributes that a draw changes

    dataset: Any
    options: LoaderOptions
    _warn: Callable[[str], None] = lambda _: None
    _gather: Callable[[Any], list[Any]] | None = None  # if given, the ranks compare their data at first draw
    _ahead: tuple[Draw | Exception | None, dict[str, Any]] | None = None  # a draw, and the place after it

    def __iter__(self) -> Iterator[Draw]:
        """The rest of this pass."""
        return iter(self.draw, None)

    def draw(self) -> Draw | None:
        """The next batch of this pass. None when the pass is over."""
        if self._ahead is not None:
            (draw, place), self._ahead = self._ahead, None
            vars(self).update(place)
            if isinstance(draw, Exception):
                raise draw
            return draw
        try:
            return self._draw()
        except StopIteration as stop:  # a loop over the batches would take it for their end
            raise RuntimeError(f"{self.options.key} raised StopIteration") from stop

    def fetch_ahead(self, upload: Callable[[Any], Any]) -> None:
        """Has the next batch ready on the device. Nothing shows until it is drawn, not even its fault."""
        if self._ahead is not None or self.pass_is_over:
            return
        here = self.place()
        outcome: Draw | Exception | None
        try:
            with keeping_host_generators():
                outcome = (draw := self.draw()) and draw._replace(batch=upload(draw.batch))
        except Exception as error:
            outcome = error
        self._ahead = outcome, self.place()
        vars(self).update(here)

    def place(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._MOVING}

    @property
    def has_own_batches(self) -> bool:
        """Whether something other than `batch_size` forms them."""
        is_loader = isinstance(self.dataset, DataLoader)
        return is_loader or self.options.batch_size is None or self.options.batch_sampler is not None

    def like(self, **changes: Any) -> Self:
        """A new feed of the same data set, with other options."""
        return type(self)(self.dataset, replace(self.options, **changes))

    def preview(self) -> "Feed":
        """The first batch alone, without moving this feed, which also closes it."""
        return self._first_only()

    def first_batch(self) -> Any:
        with closing(self._first_only()) as first:
            if (draw := first.draw()) is None:
                raise Refusal(f"{self.options.key}: the data set is empty")
            return draw.batch

    def _first_only(self) -> Self:
        """By a worker if there are any: they would all share a file that was opened in this process."""
        return self.like(max_batches=1, workers=min(1, self.options.workers), repeat=True, is_preview=True)

    def _differs_by_rank(self, fingerprint: Any) -> bool:
        """Each rank takes its part of the same data, so data that is split by rank would be split twice."""
        gather, self._gather = self._gather, None
        return gather is not None and len(set(gather(fingerprint))) > 1

    @abstractmethod
    def _draw(self) -> Draw | None: ...

    @abstractmethod
    def batches_per_pass(self) -> int | None: ...

    @property
    @abstractmethod
    def pass_is_over(self) -> bool:
        """A stream learns this only when `draw` finds it empty."""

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
        """End the loader workers, and drop what was fetched ahead. Both come again when next needed."""


class Window:
    """Draws each batch one ahead of its use, so that the last is known as such while loading overlaps."""

    def __init__(
        self,
        feed: Feed,
        size: int,
        upload: Callable[[Any], Any] | None = None,
        *,
        cycle: bool,
        can_put_back: bool = False,
        timer: Timer | None = None,
    ) -> None:
        """Without `cycle`, it ends with the pass, and is empty if a stream turns out to be over."""
        self._feed, self._size, self._upload, self._cycle = feed, size, upload, cycle
        self.draws: list[Draw] = []
        self._timer = timer or Timer()  # of the draws after this first one
        self._start = feed.place() if can_put_back else None
        self._draw()

    def __iter__(self) -> Iterator[tuple[int, Draw, bool]]:
        """Each batch with its place, and whether it is the last."""
        for index, draw in enumerate(self.draws):  # the list grows meanwhile
            if len(self.draws) == index + 1 < self._size:
                before = self._timer.enter("data")
                self._draw()
                self._timer.enter(before)
            yield index, draw, len(self.draws) == index + 1

    def place(self, upload: Callable[[Any], Any]) -> None:
        """Draws all of its batches, and keeps them on the device, for several passes over them."""
        self.draws = [draw._replace(batch=upload(draw.batch)) for _, draw, _ in self]
        self._size = len(self.draws)

    def put_back(self) -> bool:
        """For a last save: the feed's state is as before this window, but it is not fit to be drawn from."""
        vars(self._feed).update(self._start or {})
        return self._start is not None

    def prepare_next(self) -> None:
        """The next step's first batch, if the window was given a way to `upload` it."""
        if self._upload is not None:
            before = self._timer.enter("ahead")
            self._feed.fetch_ahead(self._upload)
            self._timer.enter(before)

    def _draw(self) -> None:
        draw = self._feed.draw()
        if draw is None and self._cycle:
            self._feed.next_pass()
            self._start = None if self.draws or self._start is None else self._feed.place()
            if (draw := self._feed.draw()) is None:
                raise Refusal("data.train: the data set gives no batch")
        if draw is not None:
            self.draws.append(draw)


def to_its_end(items: Iterator[Any]) -> Iterator[Any]:
    """Python also ends `map(function, ...)` and the like at a StopIteration from inside the function."""
    try:
        while True:
            yield next(items)
    except StopIteration as stop:
        calls = [frame.f_code.co_name for frame, _ in traceback.walk_tb(stop.__traceback__)][1:]
        if calls and not any("next" in name for name in calls):
            raise RuntimeError(f"{calls[-1]} raised StopIteration") from stop
