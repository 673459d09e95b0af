"""Each pass over a data set has one order for all ranks, which follows from the seed and the pass."""

import copy
import itertools
import math
import operator
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tui_trainer.engine.compute.seeding import derive, seed_host
from tui_trainer.engine.data import workers
from tui_trainer.engine.data.feed import Loading, to_its_end
from tui_trainer.errors import Refusal

_ENDLESS = 1_000_000  # items beyond ten times the length; listing more could fill the memory


class Cursor(NamedTuple):
    """Counts samples, or batches where the data set or a batch sampler forms them."""

    passes: int
    offset: int
    length: int  # of this pass, fixed when it began


class Ticket(NamedTuple):
    """All that a loader worker needs to know to make one batch."""

    indices: Any  # a tensor or a list
    purpose: tuple[object, ...]  # what its seed is derived from
    padding: bool
    after: Cursor


class Order:
    def __init__(self, dataset: Any, loading: Loading) -> None:
        self._dataset = dataset
        self._loading = loading
        self._sampler = loading.sampler if loading.batch_sampler is None else loading.batch_sampler
        self._ready_made = loading.batch_sampler is not None or loading.batch_size is None
        self.stride = loading.ranks * (1 if self._ready_made else loading.batch_size or 1)
        self._cached: dict[tuple[int, int], Any] = {}  # by pass and length; workers run ahead of training
        self._has_state = hasattr(self._sampler, "load_state_dict") and hasattr(self._sampler, "state_dict")
        self._states: dict[int, Any] = {}  # the sampler's, from just before it gave each of these passes
        if self._sampler is not None:
            self._check_sampler()
        if loading.workers and hasattr(self._sampler, "call_reader"):
            self._sampler.call_reader = workers.call

    def _check_sampler(self) -> None:
        loading, sampler = self._loading, self._sampler
        of_batches = loading.batch_sampler is not None
        section = "data" if loading.key == "data.train" else loading.key
        key = f"{section}.{'batch_sampler' if of_batches else 'sampler'}"
        duty = f"{key} must give {'lists of indexes' if of_batches else 'indexes'}"
        if isinstance(sampler, Iterator):
            raise Refusal(f"{key} can be read only once; it must be an object whose __iter__ starts a pass")
        if hasattr(sampler, "order"):
            first = [0]
        elif hasattr(sampler, "__iter__") or hasattr(sampler, "__getitem__"):
            first = self._items(0, 0)[:1]
        else:
            raise Refusal(f"{duty}, but {type(sampler).__name__} has no __iter__")
        if of_batches and first and not _is_list(first[0]):
            raise Refusal(f"{duty}. This gives single ones, as a data.sampler does")
        # Without a batch size, a list is the key of a whole batch.
        if not of_batches and loading.batch_size is not None and first and isinstance(first[0], list):
            raise Refusal(f"{duty}. This gives lists, and that is a data.batch_sampler")

    def begin(self, passes: int) -> Cursor:
        sampler = self._sampler
        if sampler is None:
            length = len(self._dataset)
        elif hasattr(sampler, "order"):
            length = sampler.length(self._dataset)
        else:
            length = len(self._items(passes, 0))  # a sampler's own `__len__` may be a guess
        return Cursor(passes, 0, length)

    def forget(self, before: float = math.inf) -> None:
        """The orders of the passes before this one, by default all."""
        before = 0 if self._loading.repeat and before < math.inf else before
        self._cached = {key: items for key, items in self._cached.items() if key[0] >= before}
        self._states = {passes: state for passes, state in self._states.items() if passes >= before}

    def fingerprint(self, cursor: Cursor) -> int | None:
        """Of the pass that the user's sampler gives."""
        is_theirs = self._sampler is not None and not hasattr(self._sampler, "order")
        return derive(self._items(cursor.passes, 0)) if is_theirs else None

    def state_at(self, cursor: Cursor) -> dict[str, Any]:
        if not self._has_state:
            return {}
        order = self.fingerprint(cursor)
        after = self._states.get(cursor.passes + 1, self._sampler.state_dict())
        return {"sampler": {"order": order, "before": self._states.get(cursor.passes), "after": after}}

    def load_state(self, cursor: Cursor, state: dict[str, Any]) -> None:
        """Only where the seed is not enough: a sampler whose state is its position would skip a pass."""
        saved = state.get("sampler")
        if self._has_state and saved and saved["order"] != self.fingerprint(cursor):
            self.forget()
            self._sampler.load_state_dict(saved["before"])
            self._items(cursor.passes, 0)
            self._sampler.load_state_dict(saved["after"])

    def batches(self, cursor: Cursor) -> int:
        return math.ceil(self.end(cursor) / self.stride)

    def end(self, cursor: Cursor) -> int:
        loading = self._loading
        end = cursor.length - (cursor.length % self.stride if loading.drop_last else 0)
        return end if loading.max_batches is None else min(end, loading.max_batches * self.stride)

    def tickets(self, cursor: Cursor) -> Iterator[Ticket]:
        """From `cursor` on, through one pass after another."""
        while True:
            while cursor.offset < self.end(cursor):
                ticket = self.ticket(cursor)
                yield ticket
                cursor = ticket.after
            cursor = self.begin(cursor.passes + 1)
            if not self.end(cursor):
                return

    def ticket(self, cursor: Cursor) -> Ticket:
        loading = self._loading
        passes, start, length = cursor
        stop = min(start + self.stride, length)
        number = 0 if loading.repeat else passes
        chosen = self._slice(self._items(number, length), start, stop, length)
        mine = chosen if loading.ranks == 1 else chosen[loading.rank :: loading.ranks]
        padding = loading.rank >= stop - start
        indices = chosen if padding else mine
        if self._ready_made:
            indices = _as_list(indices[0]) if loading.batch_sampler is not None else indices[:1]
        purpose = (loading.seed, "fetch", loading.key, number, start, loading.rank)
        return Ticket(indices, purpose, padding, Cursor(passes, stop, length))

    def _slice(self, items: Any, start: int, stop: int, length: int) -> Any:
        """A data set that has shrunk fills the rest of its pass from what it still has."""
        if self._sampler is None:
            chosen = torch.arange(start, stop) if items is None else items[start:stop]
            return chosen if len(self._dataset) >= length else chosen % len(self._dataset)
        available = self._sampler.length(self._dataset) if hasattr(self._sampler, "order") else len(items)
        if stop <= available:
            chosen = items[start:stop]
            return chosen if isinstance(chosen, Tensor) else _as_list(chosen)
        places = (place % available for place in range(start, stop))
        return [_as_list(items[place : place + 1])[0] for place in places]

    def _items(self, passes: int, length: int) -> Any:
        """None stands for counting up, which takes no memory."""
        loading, sampler = self._loading, self._sampler
        key = (0 if loading.repeat else passes, length if sampler is None else 0)
        if key not in self._cached:
            seed = derive(loading.seed, "order", loading.key, key[0])
            items: Any
            if sampler is None:
                generator = torch.Generator().manual_seed(seed)
                items = torch.randperm(length, generator=generator) if loading.shuffle else None
            elif hasattr(sampler, "order"):
                items = sampler.order(self._dataset, seed)
            else:
                if self._has_state:
                    self._states[key[0]] = copy.deepcopy(sampler.state_dict())
                items = _listed(sampler, key[0], seed, len(self._dataset))
            self._cached[key] = items
        return self._cached[key]


def _listed(sampler: Any, passes: int, seed: int, samples: int) -> list[Any]:
    """One pass of a torch sampler, with all the randomness that it may use made repeatable."""
    seed_host(seed)
    for part in (sampler, getattr(sampler, "sampler", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(passes)
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            generator.manual_seed(seed)
    limit = _ENDLESS + 10 * max(samples, operator.length_hint(sampler))
    items = list(itertools.islice(to_its_end(iter(sampler)), limit))
    if len(items) == limit:
        raise Refusal(
            f"the sampler {type(sampler).__name__} seems endless. It must end with each pass; "
            "train.steps_per_epoch goes on from one pass to the next"
        )
    return items


def _is_list(item: Any) -> bool:
    return isinstance(item, Sized) and getattr(item, "ndim", 1) > 0


def _as_list(indices: Any) -> list[Any]:
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)
