"""Batches from an `IterableDataset` or a `DataLoader`, whose order is its own."""

import copy
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from tui_trainer.engine.batches import named_tensors
from tui_trainer.engine.data import workers
from tui_trainer.engine.data.feed import Draw, Feed, Loading
from tui_trainer.engine.seeding import derive, seed_host

_END = object()


class StreamFeed(Feed):
    """Every rank reads the whole stream and keeps its turn's batch, so all know where it ends."""

    def __init__(self, dataset: Any, loading: Loading, warn: Callable[[str], None]) -> None:
        super().__init__(dataset, loading)
        self._warn = warn
        self._loader = _own_loader(dataset) if isinstance(dataset, DataLoader) else self._new_loader()
        # With workers, the data set's state lives in other processes.
        self._stateful = hasattr(dataset, "state_dict") and (self._is_loader or not loading.workers)
        self._passes = self._offset = 0
        self._over = False
        self._iterator: Iterator[Any] | None = None
        self._resumed_by_state = False
        self._newest: Any = None
        self._expected_digest: str | None = None

    @property
    def _is_loader(self) -> bool:
        return isinstance(self.dataset, DataLoader)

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

    def data_changed(self) -> None:
        """A stream in this process sees a change at once. Workers must start again, and skip ahead."""
        if self._loader.num_workers:
            self.close()
            self._newest = self._expected_digest = None

    def state_dict(self) -> dict[str, Any]:
        digest = self._expected_digest if self._newest is None else _digest(self._newest)
        position = {"passes": self._passes, "offset": self._offset, "over": self._over, "digest": digest}
        return position | {"own": self.dataset.state_dict() if self._stateful else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._passes, self._offset, self._over = state["passes"], state["offset"], state["over"]
        self._newest, self._expected_digest = None, state["digest"]
        self._resumed_by_state = self._stateful and state["own"] is not None
        if self._resumed_by_state:
            self.dataset.load_state_dict(state["own"])

    def close(self) -> None:
        workers.stop(self._iterator)
        self._iterator = None

    def _new_loader(self) -> DataLoader[Any]:
        loading = self.loading
        return DataLoader(
            self.dataset,
            batch_size=loading.batch_size,
            drop_last=loading.drop_last and loading.batch_size is not None,
            collate_fn=loading.collate,
            num_workers=loading.workers,
            pin_memory=loading.pin_memory,
            worker_init_fn=workers.prepare_worker,
        )

    def _seed(self, *parts: object) -> int:
        loading = self.loading
        seed = derive(loading.seed, "stream", loading.key, 0 if loading.repeat else self._passes, *parts)
        seed_host(seed)
        return seed

    def _begin(self) -> None:
        if hasattr(self.dataset, "set_epoch") and not self.loading.repeat:
            self.dataset.set_epoch(self._passes)
        self._seed()  # the loader draws its workers' seeds from the global generator
        self._iterator = workers.start(self._loader)

    def _open(self) -> None:
        self._begin()
        if self._resumed_by_state:
            return
        target, self._offset = self._offset, 0
        while self._offset < target and self._next() is not _END:
            pass
        if self._expected_digest not in (None, _digest(self._newest)):
            self._warn(
                f"{self.loading.key} gave other samples than before when {target} batches were skipped, "
                "so this resume is not exact. Keep data.workers as it was, draw from the global random "
                "generators, or give the data set state_dict and load_state_dict."
            )

    def _next(self) -> Any:
        assert self._iterator is not None
        self._seed(self._offset)
        batch = next(self._iterator, _END)
        just_resumed, self._resumed_by_state = self._resumed_by_state, False
        if batch is _END and just_resumed and self._offset == 0:
            self._begin()  # the state was that of the pass before, which had run out
            return self._next()
        if batch is _END:
            self._over = True
        else:
            self._offset, self._newest = self._offset + 1, batch
        return batch


def _own_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The user's loader, with workers that outlast a signal and are seeded anew for each pass."""
    if not loader.num_workers or type(loader) is not DataLoader:
        return loader
    own = copy.copy(loader)
    own.worker_init_fn = functools.partial(_prepare_then, loader.worker_init_fn)
    vars(own).update(persistent_workers=False, _iterator=None)
    return own


def _prepare_then(their_init: Callable[[int], None] | None, worker: int) -> None:
    workers.prepare_worker(worker)
    if their_init is not None:
        their_init(worker)


def _digest(batch: Any) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for _, tensor in named_tensors(batch):
        if tensor.layout is torch.strided:
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
