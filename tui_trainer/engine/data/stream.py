"""Batches from an `IterableDataset` or a `DataLoader`, whose order is its own."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from tui_trainer.engine.compute.seeding import derive, seed_host
from tui_trainer.engine.data import workers
from tui_trainer.engine.data.digest import Seen, digest
from tui_trainer.engine.data.feed import Draw, Feed, Loading

_END = object()


class StreamFeed(Feed):
    """Every rank reads the whole stream and keeps its turn's batch, so all know where it ends.

    It resumes through the stream's own state if there is one in this process, or else by skipping ahead.
    """

    def __init__(self, dataset: Any, loading: Loading, warn: Callable[[str], None]) -> None:
        super().__init__(dataset, loading)
        self._warn = warn
        self._loader = _own_loader(dataset) if isinstance(dataset, DataLoader) else self._new_loader()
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
        self._iterator: Iterator[Any] | None = None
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

    def draw(self) -> Draw | None:
        loading = self.loading
        if self._offset >= (loading.max_batches or math.inf) * loading.ranks:
            self._over = True
        if self._over:
            return None
        if self._iterator is None:
            self._open()
        turn = [batch for _ in range(loading.ranks) if (batch := self._next()) is not _END]
        if not turn:
            return None
        padding = loading.rank >= len(turn)
        return Draw(turn[0 if padding else loading.rank], None, padding)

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
        was_open = self._iterator is not None
        workers.stop(self._iterator)
        self._iterator = None
        if was_open and self.loading.repeat:
            self._restore_generators()
            if self._at_first is not None:
                self._keeper.load_state_dict(copy.deepcopy(self._at_first))

    def _new_loader(self) -> DataLoader[Any]:
        loading, dataset = self.loading, self.dataset
        return DataLoader(
            dataset if isinstance(dataset, IterableDataset) else _AsDataset(dataset),
            batch_size=loading.batch_size,
            drop_last=loading.drop_last and loading.batch_size is not None,
            collate_fn=loading.collate,
            num_workers=loading.workers,
            pin_memory=loading.pin_memory,
            worker_init_fn=workers.prepare_worker,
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
        self._iterator = workers.start(self._loader)

    def _open(self) -> None:
        self._begin()
        if self._resumed_by_state:
            return
        key, target, blind = self.loading.key, self._offset, self._resumed_blind
        self._offset, self._resumed_blind = 0, False
        while self._offset < target and self._next() is not _END:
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

    def _next(self) -> Any:
        assert self._iterator is not None
        self._seed(self._offset)
        batch = _END if self._over else next(self._iterator, _END)
        just_resumed, self._resumed_by_state = self._resumed_by_state, False
        if batch is _END and just_resumed and self._offset == 0:
            self._begin()  # the state was that of the pass before, which had run out
            return self._next()
        # A stream that ran out within this batch may have reset its state, and would resume from the top.
        self._over = batch is _END or getattr(
            getattr(self._iterator, "_dataset_fetcher", None), "ended", False
        )
        if batch is not _END:
            self._offset += 1
            self._newest = Seen(batch) if self._keeper is None else None
            if self._looks_for_twins:
                self._look_for_twins(batch)
        return batch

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
    """Torch would take any other iterable for a data set with indexes."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        samples: Iterator[Any] = iter(self._samples)
        return samples

    def __len__(self) -> int:
        return len(self._samples)


def _samplers(loader: DataLoader[Any]) -> list[Iterable[Any]]:
    found = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def _has_generator(part: Any) -> bool:
    return hasattr(getattr(part, "generator", None), "get_state")


def _own_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The user's loader, with workers that outlast a signal and are seeded anew for each pass."""
    if not loader.num_workers or hasattr(loader, "load_state_dict"):
        return loader
    own = copy.copy(loader)
    own.worker_init_fn = functools.partial(_prepare_then, loader.worker_init_fn)
    vars(own).update(persistent_workers=False, _iterator=None)
    return own


def _prepare_then(their_init: Callable[[int], None] | None, worker: int) -> None:
    workers.prepare_worker(worker)
    if their_init is not None:
        their_init(worker)
