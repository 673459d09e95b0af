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
from tui_trainer.engine.data.feed import LoaderOptions, to_its_end
from tui_trainer.errors import Refusal
from tui_trainer.nested import digest

_ENDLESS = 1_000_000  # items beyond ten times the length; listing more could fill the memory


class Position(NamedTuple):
    """Counts samples, or batches where the data set or a batch sampler forms them."""

    passes: int
    offset: int
    length: int  # of this pass, fixed when it began


class BatchIndices(NamedTuple):
    """All that a loader worker needs to know to make one batch."""

    indices: Any  # a tensor or a list
    purpose: tuple[object, ...]  # what its seed is derived from
    padding: bool
    after: Position


class Sampling:
    """Which samples come when: by counting or shuffling, by a built-in sampler, or by one of torch's kind."""

    def __init__(self, dataset: Any, options: LoaderOptions) -> None:
        self._dataset, self._options = dataset, options
        self._ready_made = options.batch_sampler is not None or options.batch_size is None
        self.stride = options.ranks * (1 if self._ready_made else options.batch_size or 1)
        sampler = options.sampler if options.batch_sampler is None else options.batch_sampler
        self._is_built_in = all(callable(getattr(sampler, name, None)) for name in ("order", "length"))
        self._is_listed = sampler is not None and not self._is_built_in
        # A sampler may count its passes, and a preview is none.
        self._sampler = copy.copy(sampler) if self._is_listed and options.is_preview else sampler
        self._has_state = self._is_listed and hasattr(sampler, "load_state_dict")
        self._orders: dict[tuple[int, int], Any] = {}  # by pass and length; workers run ahead of training
        self._states: dict[int, Any] = {}  # the sampler's, from just before it gave each of these passes
        if options.workers and hasattr(sampler, "call_reader"):
            sampler.call_reader = workers.call
        if sampler is not None:
            self._check_sampler()

    def begin(self, passes: int) -> Position:
        if self._is_listed:
            return Position(passes, 0, len(self._order(passes)))  # its own `__len__` may be a guess
        length = self._sampler.length(self._dataset) if self._is_built_in else len(self._dataset)
        return Position(passes, 0, length)

    def next_pass(self, position: Position) -> Position:
        return self.begin(0 if self._options.repeat else position.passes + 1)

    def end(self, position: Position) -> int:
        options = self._options
        end = position.length - (position.length % self.stride if options.drop_last else 0)
        return end if options.max_batches is None else min(end, options.max_batches * self.stride)

    def batch_at(self, position: Position) -> BatchIndices:
        options, (passes, start, length) = self._options, position
        stop = min(start + self.stride, length)
        chosen = self._slice(self._order(passes, length), start, stop, length)
        padding = options.rank >= stop - start
        indices = chosen if padding or options.ranks == 1 else chosen[options.rank :: options.ranks]
        if self._ready_made:
            indices = _as_list(indices[0]) if options.batch_sampler is not None else indices[:1]
        purpose = (options.seed, "fetch", options.key, passes, start, options.rank)
        return BatchIndices(indices, purpose, padding, Position(passes, stop, length))

    def batches_from(self, position: Position) -> Iterator[BatchIndices]:
        """Through one pass after another."""
        while end := self.end(position):
            while position.offset < end:
                yield (batch := self.batch_at(position))
                position = batch.after
            position = self.next_pass(position)

    def forget(self, before: float = math.inf) -> None:
        """The orders of the passes before this one, by default all."""
        self._orders = {key: order for key, order in self._orders.items() if key[0] >= before}
        self._states = {passes: state for passes, state in self._states.items() if passes >= before}

    def fingerprint(self, passes: int) -> int | None:
        return derive(self._order(passes)) if self._is_listed else None

    def state_at(self, passes: int) -> dict[str, Any] | None:
        if not self._has_state:
            return None
        order, after = self.fingerprint(passes), self._states.get(passes + 1, self._sampler.state_dict())
        return {"order": order, "before": self._states[passes], "after": after}

    def load_state(self, passes: int, state: dict[str, Any]) -> None:
        """A state may also be a place within a pass. Then loading it skips samples, and it is of no use."""
        if self._has_state:
            self._sampler.load_state_dict(state["before"])
            self.forget()
            if self.fingerprint(passes) != state["order"]:
                self.forget()
            elif digest(self._sampler.state_dict()) != digest(state["after"]):
                self._sampler.load_state_dict(state["after"])

    def _order(self, passes: int, length: int = 0) -> Any:
        """None stands for counting up, which takes no memory."""
        options, sampler = self._options, self._sampler
        if (key := (passes, length if sampler is None else 0)) not in self._orders:
            seed = derive(options.seed, "order", options.key, passes)
            if self._has_state:
                self._states[passes] = copy.deepcopy(sampler.state_dict())
            if self._is_listed:
                self._orders[key] = _listed(sampler, passes, seed, len(self._dataset))
            elif self._is_built_in:
                self._orders[key] = sampler.order(self._dataset, seed)
            else:
                generator = torch.Generator().manual_seed(seed)
                self._orders[key] = torch.randperm(length, generator=generator) if options.shuffle else None
        return self._orders[key]

    def _slice(self, order: Any, start: int, stop: int, length: int) -> Any:
        """A data set that has shrunk fills the rest of its pass from what it still has."""
        if self._sampler is None:
            chosen = torch.arange(start, stop) if order is None else order[start:stop]
            return chosen if len(self._dataset) >= length else chosen % len(self._dataset)
        if stop <= len(order):
            chosen = order[start:stop]
            return chosen if isinstance(chosen, Tensor) else _as_list(chosen)
        places = (place % len(order) for place in range(start, stop))
        return [_as_list(order[place : place + 1])[0] for place in places]

    def _check_sampler(self) -> None:
        options, sampler = self._options, self._sampler
        of_batches = options.batch_sampler is not None
        key = f"{options.key.removesuffix('.train')}.{'batch_sampler' if of_batches else 'sampler'}"
        duty = f"{key} must give {'lists of indexes' if of_batches else 'indexes'}"
        if isinstance(sampler, Iterator):
            raise Refusal(f"{key} can be read only once; it must be an object whose __iter__ starts a pass")
        if self._is_listed and not (hasattr(sampler, "__iter__") or hasattr(sampler, "__getitem__")):
            raise Refusal(f"{duty}, but {type(sampler).__name__} has no __iter__")
        for first in self._order(0)[:1] if self._is_listed else [0]:
            if of_batches and not (isinstance(first, Sized) and getattr(first, "ndim", 1) > 0):
                raise Refusal(f"{duty}. This gives single ones, as a data.sampler does")
            if not self._ready_made and isinstance(first, list):  # else it is the key of a whole batch
                raise Refusal(f"{duty}. This gives lists, and that is a data.batch_sampler")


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


def _as_list(indices: Any) -> list[Any]:
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)
