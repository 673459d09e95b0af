"""Batches from an `IterableDataset` or a `DataLoader`, whose order is its own."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from tui_trainer.engine.compute.seeding import derive, seed_fetch
from tui_trainer.engine.data import workers
from tui_trainer.engine.data.feed import Draw, Feed, collate_and_size, size_of, to_its_end
from tui_trainer.nested import digest, named_tensors, versions


@dataclass(eq=False)
class StreamFeed(Feed):
    """Every rank reads the whole stream and keeps its turn's batch, so all know where it ends.

    It resumes through the stream's own state if there is one in this process, or else by skipping ahead.
    """

    _MOVING = ("_offset", "_over", "_newest_digest")

    def __post_init__(self) -> None:
        dataset, options = self.dataset, self.options
        self._loader = loader = dataset if isinstance(dataset, DataLoader) else self._new_loader()
        self._source = dataset.dataset if isinstance(dataset, DataLoader) else dataset
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        # What has the stream's state. With workers, a data set's own lives in other processes.
        owners: list[Any] = [dataset] if isinstance(dataset, DataLoader) else []
        owners += [self._source] if self._is_iterable and not loader.num_workers else []
        self._stateful: Any = next((one for one in owners if hasattr(one, "load_state_dict")), None)
        # A stream that keeps its place would otherwise go on from wherever an evaluation left it.
        self._at_first = copy.deepcopy(self._own_state()) if options.repeat and self._is_iterable else None
        found = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
        self._samplers: list[Any] = list({id(sampler): sampler for sampler in found}.values())
        generators: list[Any] = [getattr(part, "generator", None) for part in (loader, *self._samplers)]
        self._generators = [each for each in generators if hasattr(each, "get_state")]
        self._generators_at_start = self._generator_states()
        self._passes = self._offset = 0
        self._over = self._resumed_by_state = self._resumed_blind = False
        self._iterator: workers.Batches | None = None
        self._newest_digest: Callable[[], str | None] = _unknown
        self._first_digests: list[str] = []

    def batches_per_pass(self) -> int | None:
        try:
            batches = math.ceil(len(self._loader) / self.options.ranks)
        except TypeError:
            return self.options.max_batches
        return min(batches, self.options.max_batches or batches)

    @property
    def pass_is_over(self) -> bool:
        return self._over

    def can_fetch_ahead(self, *, may_change: bool) -> bool:
        """A stream in this process cannot take a batch back, so it must not be changed after giving one."""
        return self._stateful is None and bool(self._loader.num_workers or not may_change)

    def _draw(self) -> Draw | None:
        options = self.options
        self._over |= self._offset >= (options.max_batches or math.inf) * options.ranks
        if self._over:
            return None
        if self._iterator is None:
            self._open()
        turn = [draw for _ in range(options.ranks) if (draw := self._next()) is not None]
        if self._gather and self._differs_by_rank(digest([one.batch for one in turn[:1]])):
            self._warn(
                f"{options.key} gives other samples on each rank. If it splits itself by rank, most are "
                "never seen: each rank must read the whole stream, and the trainer deals it out."
            )
        if not turn:
            return None
        return turn[options.rank] if options.rank < len(turn) else turn[0]._replace(padding=True)

    def _first_only(self) -> Self:
        first = super()._first_only()
        if isinstance(first._loader.dataset, _AsDataset):
            first._loader.dataset.borrows_from = self._loader.dataset
        return first

    def next_pass(self) -> None:
        self.close()
        self._passes = 0 if self.options.repeat else self._passes + 1
        self._offset, self._over, self._newest_digest = 0, False, _unknown
        self._generators_at_start = self._generator_states()

    def data_changed(self) -> None:
        """A stream in this process sees a change at once. Workers must start again, and skip ahead."""
        if self._loader.num_workers and self._stateful is None:
            self.close()
            self._newest_digest = _unknown

    def state_dict(self) -> dict[str, Any]:
        return {
            "passes": self._passes,
            "offset": self._offset,
            "ranks": self.options.ranks,
            "over": self._over,
            "digest": self._newest_digest(),
            "generators": self._generator_states() if self._over else self._generators_at_start,
            "own": self._own_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._passes, self._offset, self._over = state["passes"], state["offset"], state["over"]
        self._newest_digest = lambda: state["digest"]
        if (ranks := self.options.ranks) != state["ranks"]:  # the global batch is the same, in other pieces
            self._offset, self._newest_digest = math.ceil(self._offset / state["ranks"]) * ranks, _unknown
            if self._offset and self._loader.num_workers > 1 and not self._over:
                self._warn(
                    f"{self.options.key}: workers take turns by the batch, so with another batch size "
                    "this pass may repeat or leave out some samples"
                )
        self._generators_at_start = state["generators"]
        self._restore_generators()
        self._resumed_by_state = self._stateful is not None and state["own"] is not None
        if self._resumed_by_state:
            self._stateful.load_state_dict(state["own"])
        # Workers begin each pass with a new copy of the stream, which remembers nothing.
        self._resumed_blind = self._is_iterable and not (self._resumed_by_state or self._loader.num_workers)

    def close(self) -> None:
        if self._iterator is None:
            return
        self._iterator.close()
        self._iterator = self._ahead = None
        if self.options.repeat:
            self._restore_generators()
            if self._at_first is not None:
                self._stateful.load_state_dict(copy.deepcopy(self._at_first))

    def _new_loader(self) -> DataLoader[Any]:
        options, dataset = self.options, self.dataset
        return DataLoader(
            dataset if isinstance(dataset, IterDataPipe) else _AsDataset(dataset),
            batch_size=options.batch_size,
            drop_last=options.drop_last and options.batch_size is not None,
            collate_fn=options.collate,
            num_workers=options.workers,
            pin_memory=options.pin_memory,
        )

    def _own_state(self) -> Any:
        return None if self._stateful is None else self._stateful.state_dict()

    def _generator_states(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators]

    def _restore_generators(self) -> None:
        for generator, state in zip(self._generators, self._generators_at_start, strict=False):
            generator.set_state(state)

    def _seed(self, *parts: object) -> None:
        options = self.options
        seed_fetch(derive(options.seed, "stream", options.key, self._passes, *parts), options.device)

    def _begin(self) -> None:
        if self.options.repeat:  # `close` puts them back, as the training loader may share them
            self._generators_at_start = self._generator_states()
        else:
            self._restore_generators()
            for part in (self._source, *self._samplers):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(self._passes)
        self._seed()  # the loader draws its workers' seeds from the global generator
        self._iterator = workers.Batches(_for_one_pass(self._loader))

    def _open(self) -> None:
        self._begin()
        if self._resumed_by_state:
            return
        key, target, blind = self.options.key, self._offset, self._resumed_blind
        self._offset, self._resumed_blind, expected = 0, False, self._newest_digest()
        while self._offset < target and self._next() is not None:
            pass
        if self._offset < target or (expected is not None and expected != self._newest_digest()):
            self._warn(
                f"{key} gave other samples than before when {target} batches were skipped, "
                "so this resume is not exact. Keep data.workers as it was, draw from the global random "
                "generators, or give the data set state_dict and load_state_dict."
            )
        elif blind and self._passes and not target:
            self._warn(
                f"{key} has no state_dict, so its pass {self._passes + 1} begins afresh. "
                "That is exact only if its samples owe nothing to the passes before."
            )

    def _next(self) -> Draw | None:
        assert self._iterator is not None
        self._seed(self._offset)
        draw = None if self._over else _next_of(self._iterator)
        just_resumed, self._resumed_by_state = self._resumed_by_state, False
        if draw is None and just_resumed and self._offset == 0:
            self._begin()  # the state was that of the pass before, which had run out
            return self._next()
        # A stream that ran out within this batch may have reset its state, and would resume from the top.
        self._over = draw is None or self._iterator.ran_out
        if draw is not None:
            self._offset += 1
            self._newest_digest = _digest_later(draw.batch) if self._stateful is None else _unknown
            if self._is_iterable and self._loader.num_workers > 1 and len(self._first_digests) < 2:
                self._look_for_twins(draw.batch)
        return draw

    def _look_for_twins(self, batch: Any) -> None:
        """Workers take turns, so the first two batches come from two of them."""
        self._first_digests.append(digest(batch))
        if self._offset == 2 and self._first_digests[:1] == self._first_digests[1:]:
            self._warn(
                f"{self.options.key}: two loader workers gave the same batch, so each sample probably comes "
                f"{self._loader.num_workers} times a pass. Split the stream by "
                "torch.utils.data.get_worker_info(), or use at most one worker."
            )


class _AsDataset(IterableDataset[Any]):
    """Torch would take an iterable that is no `IterableDataset` for a data set with indexes."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples
        self.borrows_from: Any = None  # for a preview, which must take no sample from the feed it stands for
        self._lent: tuple[Any, Any] = (None, None)  # an iterator, and it with the borrowed samples put back

    def __iter__(self) -> Iterator[Any]:
        owner, source = self if self.borrows_from is None else self.borrows_from, iter(self._samples)
        samples = owner._lent[1] if source is owner._lent[0] else source
        if owner is not self and type(source).__module__ in ("builtins", "itertools"):  # these never rewind
            rest, samples = itertools.tee(samples)
            owner._lent = source, rest
        return to_its_end(samples)

    def __getattr__(self, name: str) -> Any:
        """For `get_worker_info().dataset`."""
        if name.startswith("__") or name == "_samples":
            raise AttributeError(name)
        return getattr(self._samples, name)

    def __len__(self) -> int:
        return len(self._samples)


def _digest_later(batch: Any) -> Callable[[], str | None]:
    """Hashing takes time, so it waits until a checkpoint asks. A step may change the batch meanwhile."""
    tensors = [tensor for _, tensor in named_tensors(batch) if not tensor.is_inference()]
    before = versions(tensors)
    return lambda: digest(batch) if versions(tensors) == before else None


def _unknown() -> None:
    return None


def _for_one_pass(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A subclass may keep a state, or look at its batches, and is then left as it is."""
    is_plain = workers.is_plain(loader)
    if hasattr(loader, "load_state_dict") or not (is_plain or loader.num_workers):
        return loader
    own = workers.prepared(loader)
    if is_plain:
        of_samples = loader.batch_sampler is not None
        own.collate_fn = functools.partial(collate_and_size, loader.collate_fn, of_samples=of_samples)
    return own


def _next_of(batches: workers.Batches) -> Draw | None:
    try:
        batch = next(batches)
    except StopIteration:
        return None
    return batch if isinstance(batch, Draw) else Draw(batch, size_of(batch))
