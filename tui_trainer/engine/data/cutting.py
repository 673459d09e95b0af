"""Cuts a batch that is already collated into smaller ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from tui_trainer.engine.data.feed import Draw, Size, size_of
from tui_trainer.errors import Refusal
from tui_trainer.nested import is_graph, items_of, named_tensors, with_items

_CONSTANTS = (type(None), str, bytes, int, float)


def samples_in(draw: Draw) -> int:
    return (draw.size or size_of(draw.batch)).samples


def cut(draw: Draw, pieces: int, on_number: Callable[[str], None] = lambda _: None) -> list[Draw]:
    """As `tensor_split` does. A batch that could be cut in two ways stays whole. Raises `Refusal`.

    `on_number` hears of each single number in it, which may be about the whole batch.
    """
    cutter = _Cutter(count := samples_in(draw), on_number)
    ends = accumulate((count // pieces + (piece < count % pieces) for piece in range(pieces)), initial=0)
    indices = draw.indices if draw.indices is not None and len(draw.indices) == count else None
    draws = [
        Draw(
            cutter.take(draw.batch, slice(start, end)),
            Size(end - start),
            None if indices is None else indices[start:end],
            draw.padding,
        )
        for start, end in pairwise(ends)
    ]
    return [draw] if cutter.is_in_doubt and not cutter.has_listed_samples else draws


@dataclass
class _Cutter:
    """A list holds either the samples, as in detection, or fields that each hold all samples.

    One that is as long as the batch, with items that are too, could be either. It is taken for samples if
    another list of the batch has tensors and can be nothing else.
    """

    count: int
    on_number: Callable[[str], None]
    has_listed_samples = False
    is_in_doubt = False

    def take(self, value: Any, rows: slice, path: str = "") -> Any:
        if isinstance(value, _CONSTANTS) or getattr(value, "ndim", None) == 0:
            if not isinstance(value, None | str | bytes | bool):
                self.on_number(f"batch{path}")
            return value
        if is_graph(value) and self._is_field(value):
            return type(value).from_data_list(value[rows])
        if isinstance(value, Tensor | np.ndarray):
            if len(value) != self.count:
                raise self._refusal(f"batch{path} has the shape {list(value.shape)}, with no row for each")
            return value[rows]
        if is_graph(value) or isinstance(value, PackedSequence) or (items := items_of(value)) is None:
            raise self._refusal(f"batch{path} is of the type {type(value).__name__}")
        if self._is_as_long(value):
            may_be_fields = all(self._is_field(item, with_constants=not path) for item in value)
            is_usual = may_be_fields and not path and not all(isinstance(item, Mapping) for item in value)
            if not is_usual:  # as a pair of inputs and labels is, also for two samples
                self.is_in_doubt |= may_be_fields
                self.has_listed_samples |= not may_be_fields and any(named_tensors(value))
                return value[rows]
        return with_items(
            value, {key: self.take(one, rows, f"{path}[{key!r}]") for key, one in items.items()}
        )

    def _is_as_long(self, value: Any) -> bool:
        return type(value) in (list, tuple) and len(value) == self.count

    def _is_field(self, value: Any, *, with_constants: bool = False) -> bool:
        """Whether all of it has a row for each sample."""
        if is_graph(value):
            return getattr(value, "num_graphs", 0) == self.count
        if isinstance(value, Tensor | np.ndarray):
            return value.shape[:1] == (self.count,)
        items = (items_of(value) or {}).values()
        parts = [item for item in items if not (with_constants and isinstance(item, _CONSTANTS))]
        return self._is_as_long(value) or (bool(parts) and all(map(self._is_field, parts)))

    def _refusal(self, fault: str) -> Refusal:
        return Refusal(f"memory.split cannot cut a batch of {self.count} samples, as {fault}")
