"""Makes the batch that a ticket names, in the training process or in a loader worker."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate, default_convert

from tui_trainer.engine.compute.seeding import derive, seed_host
from tui_trainer.engine.data.feed import Loading
from tui_trainer.engine.data.order import Ticket


class Share(Subset[Any]):
    """A part of a data set, which still offers the whole's attributes, such as `num_classes`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class Fetcher(Dataset[Any]):
    def __init__(self, dataset: Any, loading: Loading) -> None:
        self._dataset = dataset
        self._one_item = loading.batch_size is None and loading.batch_sampler is None
        self._collate: Callable[..., Any] = loading.collate or (
            default_convert if self._one_item else default_collate
        )
        # Whole batches by one lookup, but only where that gives what `__getitem__` and collating would.
        self._whole, self._rows = (None, None) if loading.collate or self._one_item else _tensor_rows(dataset)

    @property
    def takes_whole_batches(self) -> bool:
        return self._whole is not None

    def __getitem__(self, ticket: Ticket) -> Any:
        indices = ticket.indices
        if self._whole is not None:
            rows = indices if isinstance(indices, Tensor) else torch.tensor(indices)
            rows = rows if self._rows is None else self._rows.index_select(0, rows)
            return [
                tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device))
                for tensor in self._whole.tensors
            ]
        seed_host(derive(*ticket.purpose))
        indices = indices.tolist() if isinstance(indices, Tensor) else indices
        if self._one_item:
            return self._collate(self._dataset[indices[0]])
        if callable(getattr(self._dataset, "__getitems__", None)):
            return self._collate(self._dataset.__getitems__(indices))
        return self._collate([self._dataset[index] for index in indices])


def tensor_dataset(dataset: Any) -> TensorDataset | None:
    """The tensors behind a data set that does nothing but index them."""
    while type(dataset) in (Subset, Share):
        dataset = dataset.dataset
    is_plain = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    if not is_plain or hasattr(dataset, "__getitems__"):
        return None
    plain: TensorDataset = dataset
    return plain if all(tensor.layout is torch.strided for tensor in plain.tensors) else None


def _tensor_rows(dataset: Any) -> tuple[TensorDataset | None, Tensor | None]:
    whole, rows = tensor_dataset(dataset), None
    while whole is not None and dataset is not whole:
        outer = torch.as_tensor(dataset.indices, dtype=torch.int64) % max(1, len(dataset.dataset))
        rows, dataset = outer if rows is None else outer[rows], dataset.dataset
    return whole, rows
