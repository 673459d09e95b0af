"""Makes the batch that a ticket names, in the training process or in a loader worker."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate, default_convert

from tui_trainer.engine.compute.seeding import derive, seed_host
from tui_trainer.engine.data.collating import Collate, Collated, Size
from tui_trainer.engine.data.feed import Loading
from tui_trainer.engine.data.order import Ticket


class Share(Subset[Any]):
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
            part = (
                [whole[index] for index in self.indices] if isinstance(whole, list) else whole[self.indices]
            )
            known[name] = whole, part
        return known[name][1]


class Fetcher(Dataset[Any]):
    def __init__(self, dataset: Any, loading: Loading) -> None:
        self._dataset = dataset
        self._one_item = loading.batch_size is None and loading.batch_sampler is None
        default = default_convert if self._one_item else default_collate
        self._collate = Collate(loading.collate or default, of_samples=not self._one_item)
        # Whole batches by one lookup, but only where that gives what `__getitem__` and collating would.
        self._whole, self._rows = (None, None) if loading.collate or self._one_item else _tensor_rows(dataset)

    @property
    def suits_workers(self) -> bool:
        """One lookup is quicker without them, and a forked process cannot use a GPU."""
        held = tensor_dataset(self._dataset)
        return self._whole is None and (held is None or all(tensor.is_cpu for tensor in held.tensors))

    def __getitem__(self, ticket: Ticket) -> Collated:
        indices = ticket.indices
        if self._whole is not None:
            rows = indices if isinstance(indices, Tensor) else torch.tensor(indices)
            rows = rows if self._rows is None else self._rows.index_select(0, rows)
            batch = [
                tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device))
                for tensor in self._whole.tensors
            ]
            return Collated(batch, Size(rows.shape[0]))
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
