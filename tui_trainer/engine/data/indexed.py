"""Batches from a data set that has a length and can be indexed."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate, default_convert

from tui_trainer.engine.compute.hardware import upload
from tui_trainer.engine.compute.seeding import derive, seed_fetch
from tui_trainer.engine.data import workers
from tui_trainer.engine.data.feed import Draw, Feed, LoaderOptions, Size, collate_and_size
from tui_trainer.engine.data.sampling import BatchIndices, Position, Sampling
from tui_trainer.errors import Refusal


@dataclass(eq=False)
class IndexedFeed(Feed):
    _MOVING = ("_position",)

    def __post_init__(self) -> None:
        self._sampling = Sampling(self.dataset, self.options)
        self._fetcher = _Fetcher(self.dataset, self.options)
        self._workers: workers.Batches | None = None
        self._issued: Iterator[BatchIndices] = iter(())  # what the workers were asked for
        self._preview: Feed | None = None
        self._move_to(self._sampling.begin(0))

    def _move_to(self, position: Position) -> None:
        self._position, self._end = position, self._sampling.end(position)
        self._sampling.forget(before=position.passes)

    def batches_per_pass(self) -> int:
        return math.ceil(self._end / self._sampling.stride)

    @property
    def pass_is_over(self) -> bool:
        return self._position.offset >= self._end

    @property
    def is_between_passes(self) -> bool:
        return self.pass_is_over or not self._position.offset

    def _draw(self) -> Draw | None:
        if self.pass_is_over:
            return None
        if self._gather and self._differs_by_rank(self._sampling.fingerprint(self._position.passes)):
            raise Refusal(
                f"the sampler of {self.options.key} gives an order that differs by rank. It must give the "
                "whole pass, the same on each rank, and the trainer deals that out"
            )
        if self.options.workers and self._fetcher.suits_workers:
            self._workers = self._workers or self._start_workers()
            draw, wanted = next(self._workers), next(self._issued)
        else:
            wanted = self._sampling.batch_at(self._position)
            draw = self._fetcher[wanted]
        self._position = wanted.after
        return Draw(draw.batch, draw.size, wanted.indices, wanted.padding)

    def preview(self) -> Feed:
        if self._preview is None or not self.options.workers:  # starting a worker takes longer than a step
            self._preview = self._first_only()
        return self._preview

    def next_pass(self) -> None:
        if not self.pass_is_over:
            self.close()
        self._move_to(self._sampling.next_pass(self._position))

    def data_changed(self) -> None:
        self.close()
        if self._preview is not None:
            self._preview.data_changed()
        self._sampling.forget()
        self._fetcher = _Fetcher(self.dataset, self.options)
        if self._position.offset == 0:
            self._move_to(self._sampling.begin(self._position.passes))

    def state_dict(self) -> dict[str, Any]:
        sampler = self._sampling.state_at(self._position.passes)
        return {**self._position._asdict(), "samples": len(self.dataset), "sampler": sampler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data_changed()
        self._move_to(Position(state["passes"], state["offset"], state["length"]))
        if state.get("sampler") is not None:
            self._sampling.load_state(state["passes"], state["sampler"])

    def close(self) -> None:
        for part in (self._workers, self._preview):
            if part is not None:
                part.close()
        self._workers = self._ahead = None

    def _start_workers(self) -> workers.Batches:
        """They last across passes, since the indices never run out."""
        ahead, self._issued = itertools.tee(self._sampling.batches_from(self._position))
        # A tensor would travel to a worker through shared memory, with all of the pass's order.
        keys = (one._replace(indices=_as_numbers(one.indices)) for one in ahead)
        return workers.mapped(self._fetcher, keys, self.options.workers, self.options.pin_memory)


class Split(Subset[Any]):
    """A part of a data set, which still offers the whole's attributes, such as `num_classes`.

    Of one with an item for each sample, such as `targets`, it offers its own samples' items.
    """

    dataset: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        whole = getattr(self.dataset, name)
        has_rows = isinstance(whole, list) or (isinstance(whole, Tensor | np.ndarray) and whole.ndim)
        if not has_rows or len(whole) != len(self.dataset):
            return whole
        known = vars(self).setdefault("_parts", {})
        if name not in known or known[name][0] is not whole:
            rows = self.indices
            known[name] = whole, [whole[row] for row in rows] if isinstance(whole, list) else whole[rows]
        return known[name][1]


class _Fetcher:
    """Makes a batch, in the training process or in a loader worker."""

    def __init__(self, dataset: Any, options: LoaderOptions) -> None:
        self._dataset, self._accelerator = dataset, options.device
        self._one_item = options.batch_size is None and options.batch_sampler is None
        self._collate = options.collate or (default_convert if self._one_item else default_collate)
        # Whole batches by one lookup, but only where that gives what `__getitem__` and collating would.
        self._whole = None if options.collate or self._one_item else tensor_dataset(dataset)
        self._rows = None if self._whole is None else _rows_in_whole(dataset)
        held = getattr(tensor_dataset(dataset), "tensors", ())
        self._device = next((tensor.device for tensor in held if not tensor.is_cpu), None)

    @property
    def suits_workers(self) -> bool:
        """One lookup is quicker without them, and a forked process cannot use a GPU."""
        return self._whole is None and self._device is None

    def __getitem__(self, wanted: BatchIndices) -> Draw:
        indices = wanted.indices
        if self._whole is not None:
            rows = indices if isinstance(indices, Tensor) else torch.tensor(indices)
            rows = rows if self._rows is None else self._rows.index_select(0, rows)
            there = upload(rows, self._device) if self._device else rows
            batch = [each.index_select(0, rows if each.is_cpu else there) for each in self._whole.tensors]
            return Draw(batch, Size(rows.shape[0]))
        seed_fetch(derive(*wanted.purpose), self._accelerator)
        indices = _as_numbers(indices)
        if self._one_item:
            items = self._dataset[indices[0]]
        elif callable(getattr(self._dataset, "__getitems__", None)):
            items = self._dataset.__getitems__(indices)
        else:
            items = [self._dataset[index] for index in indices]
        return collate_and_size(self._collate, items, of_samples=not self._one_item)


def _as_numbers(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, Tensor) else indices


def tensor_dataset(dataset: Any) -> TensorDataset | None:
    """The tensors behind a data set that does nothing but index them."""
    while type(dataset) in (Subset, Split):
        dataset = dataset.dataset
    is_plain = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    if not is_plain or hasattr(dataset, "__getitems__"):
        return None
    plain: TensorDataset = dataset
    return plain if all(tensor.layout is torch.strided for tensor in plain.tensors) else None


def _rows_in_whole(dataset: Any) -> Tensor | None:
    """Where the samples lie in the set inside all `Subset`s. None if there is no `Subset`."""
    if type(dataset) not in (Subset, Split):
        return None
    rows = torch.as_tensor(dataset.indices, dtype=torch.int64) % max(1, len(dataset.dataset))
    inner = _rows_in_whole(dataset.dataset)
    return rows if inner is None else inner[rows]
