"""Batches from an `IterableDataset` or a `DataLoader`, whose order is its own."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from tui_trainer.engine.compute.seeding import derive, seed_host
from tui_trainer.engine.data import workers
from tui_trainer.engine.data.collating import Collate, Collated, size_of
from tui_trainer.engine.data.digest import Seen, digest
from tui_trainer.engine.data.feed import Draw, Feed, Gather, Loading, to_its_end


class StreamFeed(Feed):
    """Every rank reads the whole stream and keeps its turn's batch, so all know where it ends.

    It resumes through the stream's own state if there is one in this process, or else by skipping ahead.
    """

    def __init__(
        self, dataset: Any, loading: Loading, warn: Callable[[str], None], gather: Gather | None = None
    ) -> None:
        super().__init__(dataset, loading, gather)
        self._warn = warn
        self._loader = dataset if isinstance(dataset, DataLoader) else self._new_loader()
        self._source = dataset.dataset if isinstance(dataset, DataLoader) else dataset
        self._is_iterable = isinstance(self._loader.dataset, IterableDataset)
        self._keeper = self._find_keeper()
        # A stream that keeps its place would otherwise go on from wherever an evaluation left it.
        self._at_first = copy.deepcopy(self._own_state()) if loading.repeat and self._is_iterable else None
        self._samplers = _samplers(self._loader)
        parts: list[Any] = [self._loader, *self._samplers]
        self._generators = [part.generator for part in parts if _has_generator(part)]
        self._generators_at_start = self._generator_states()
        self._passes = self._offset = 0
        self._over = self._resumed_by_state = self._resumed_blind = False
        self._iterator: workers.Batches | None = None
        self._newest: Seen | None = None
        self._expected_digest: str | None = None
        self._first_digest: str | None = None
        self._looks_for_twins = self._is_iterable and self._loader.num_workers > 1

    def batches_per_pass(self) -> int | None:
        try:
            batches = math.ceil(len(self._loader) / self.loading.ranks)
        except TypeError:
            return self.loading.max_batches
        return min(batches, self.loading.max_batches or batches)

    @property
    def pass_is_over(self) -> bool:
        return self._over

    def _draw(self) -> Draw | None:
        loading = self.loading
        if self._offset >= (loading.max_batches or math.inf) * loading.ranks:
            self._over = True
        if self._over:
            return None
        if self._iterator is None:
            self._open()
        turn = [batch for _ in range(loading.ranks) if (batch := self._next()) is not None]
        if self._gather and self._differs_by_rank(lambda: digest([one.batch for one in turn[:1]])):
            self._warn(
                f"{loading.key} gives other samples on each rank. If it splits itself by rank, most are "
                "never seen: each rank must read the whole stream, and the trainer deals it out."
            )
        if not turn:
            return None
        padding = loading.rank >= len(turn)
        batch, size = turn[0 if padding else loading.rank]
        return Draw(batch, None, padding, size)

    def first_only(self) -> Feed:
        first = StreamFeed(self.dataset, self.loading.of_first_batch(), lambda _: None)
        if isinstance(first._loader.dataset, _AsDataset):
            first._loader.dataset.borrows_from = self._loader.dataset
        return first

    def next_pass(self) -> None:
        self.close()
        self._passes, self._offset, self._over = self._passes + 1, 0, False
        self._newest = self._expected_digest = None
        self._generators_at_start = self._generator_states()

    def data_changed(self) -> None:
        """A stream in this process sees a change at once. Workers must start again, and skip ahead."""
        if self._loader.num_workers and self._keeper is None:
            self.close()
            self._newest = self._expected_digest = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "passes": self._passes,
            "offset": self._offset,
            "ranks": self.loading.ranks,
            "over": self._over,
            "digest": self._expected_digest if self._newest is None else self._newest.digest(),
            "generators": self._generator_states() if self._over else self._generators_at_start,
            "own": self._own_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._passes, self._offset, self._over = state["passes"], state["offset"], state["over"]
        self._newest, self._expected_digest = None, state["digest"]
        if (ranks := self.loading.ranks) != state["ranks"]:  # the global batch is the same, in other pieces
            self._offset, self._expected_digest = math.ceil(self._offset / state["ranks"]) * ranks, None
            if self._offset and self._loader.num_workers > 1 and not self._over:
                self._warn(
                    f"{self.loading.key}: workers take turns by the batch, so with another batch size "
                    "this pass may repeat or leave out some samples"
                )
        self._generators_at_start = state["generators"]
        self._restore_generators()
        self._resumed_by_state = self._keeper is not None and state["own"] is not None
        if self._resumed_by_state:
            self._keeper.load_state_dict(state["own"])
        # Workers begin each pass with a new copy of the stream, which remembers nothing.
        self._resumed_blind = self._is_iterable and not (self._resumed_by_state or self._loader.num_workers)

    def close(self) -> None:
        if self._iterator is None:
            return
        self._iterator.close()
        self._iterator = None
        if self.loading.repeat:
            self._restore_generators()
            if self._at_first is not None:
                self._keeper.load_state_dict(copy.deepcopy(self._at_first))

    def _new_loader(self) -> DataLoader[Any]:
        loading, dataset = self.loading, self.dataset
        return DataLoader(
            dataset if isinstance(dataset, IterDataPipe) else _AsDataset(dataset),
            batch_size=loading.batch_size,
            drop_last=loading.drop_last and loading.batch_size is not None,
            collate_fn=loading.collate,
            num_workers=loading.workers,
            pin_memory=loading.pin_memory,
        )

    def _find_keeper(self) -> Any:
        """What has the stream's state. With workers, a data set's own lives in other processes."""
        candidates: list[Any] = [self.dataset] if isinstance(self.dataset, DataLoader) else []
        candidates += [self._source] if self._is_iterable and not self._loader.num_workers else []
        return next((one for one in candidates if hasattr(one, "load_state_dict")), None)

    def _own_state(self) -> Any:
        return None if self._keeper is None else self._keeper.state_dict()

    def _generator_states(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators]

    def _restore_generators(self) -> None:
        for generator, state in zip(self._generators, self._generators_at_start, strict=False):
            generator.set_state(state)

    def _seed(self, *parts: object) -> None:
        loading = self.loading
        seed_host(derive(loading.seed, "stream", loading.key, 0 if loading.repeat else self._passes, *parts))

    def _begin(self) -> None:
        if self.loading.repeat:  # `close` puts them back, as the training loader may share them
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
        key, target, blind = self.loading.key, self._offset, self._resumed_blind
        self._offset, self._resumed_blind = 0, False
        while self._offset < target and self._next() is not None:
            pass
        found = None if self._newest is None else self._newest.digest()
        if self._offset < target or self._expected_digest not in (None, found):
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

    def _next(self) -> Collated | None:
        assert self._iterator is not None
        self._seed(self._offset)
        collated = None if self._over else _next_of(self._iterator)
        just_resumed, self._resumed_by_state = self._resumed_by_state, False
        if collated is None and just_resumed and self._offset == 0:
            self._begin()  # the state was that of the pass before, which had run out
            return self._next()
        # A stream that ran out within this batch may have reset its state, and would resume from the top.
        self._over = collated is None or self._iterator.ran_out
        if collated is not None:
            self._offset += 1
            self._newest = Seen(collated.batch) if self._keeper is None else None
            if self._looks_for_twins:
                self._look_for_twins(collated.batch)
        return collated

    def _look_for_twins(self, batch: Any) -> None:
        """Workers take turns, so the first two batches come from two of them."""
        if self._first_digest is None:
            self._first_digest = digest(batch)
            return
        self._looks_for_twins = False
        if self._offset == 2 and digest(batch) == self._first_digest:
            self._warn(
                f"{self.loading.key}: two loader workers gave the same batch, so each sample probably comes "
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


def _samplers(loader: DataLoader[Any]) -> list[Iterable[Any]]:
    found = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def _has_generator(part: Any) -> bool:
    return hasattr(getattr(part, "generator", None), "get_state")


def _for_one_pass(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A subclass may keep a state, or look at its batches, and is then left as it is."""
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    if hasattr(loader, "load_state_dict") or not (is_plain or loader.num_workers):
        return loader
    own = workers.prepared(loader)
    if is_plain:
        own.collate_fn = Collate(loader.collate_fn, of_samples=loader.batch_sampler is not None)
    return own


def _next_of(batches: workers.Batches) -> Collated | None:
    try:
        batch = next(batches)
    except StopIteration:
        return None
    return batch if isinstance(batch, Collated) else Collated(batch, size_of(batch))
