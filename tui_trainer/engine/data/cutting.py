"""Cuts a batch that is already collated into smaller ones."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from tui_trainer.engine.data.feed import Draw, Size, size_of
from tui_trainer.errors import Refusal
from tui_trainer.nested import is_graph, items_of, with_items

_CONSTANTS = (type(None), str, bytes, int, float)


def samples_in(draw: Draw) -> int:
    return (draw.size or size_of(draw.batch)).samples


def cut(draw: Draw, pieces: int) -> list[Draw]:
    """As `tensor_split` does. A batch that could be cut in two ways stays whole. Raises `Refusal`."""
    rows = samples_in(draw)
    cutter = _Cutter(rows)
    if (fault := cutter.fault(draw.batch, "batch")) is not None:
        raise Refusal(f"memory.split cannot cut a batch of {rows} samples, as {fault}")
    if cutter.is_in_doubt and not cutter.lists_samples:
        return [draw]
    ends = np.cumsum([rows // pieces + (piece < rows % pieces) for piece in range(pieces)]).tolist()
    indices = draw.indices if draw.indices is not None and len(draw.indices) == rows else None
    return [
        Draw(
            cutter.take(draw.batch, slice(start, end), is_top=True),
            Size(end - start),
            None if indices is None else indices[start:end],
            draw.padding,
        )
        for start, end in zip([0, *ends], ends, strict=False)
    ]


class _Cutter:
    """A list holds either the samples, as detection's do, or fields that each hold all samples.

    One that is as long as the batch, with items that are too, could be either. If another list of the
    batch can only hold samples, it does too.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.lists_samples = self.is_in_doubt = False

    def fault(self, value: Any, path: str) -> str | None:
        if is_graph(value):
            return None if getattr(value, "num_graphs", 0) == self._rows else f"{path} is one graph"
        if isinstance(value, Tensor | np.ndarray):
            is_fit = not value.ndim or len(value) == self._rows
            return None if is_fit else f"{path} has the shape {list(value.shape)}, with no row for each"
        if isinstance(value, PackedSequence) or (items := items_of(value)) is None:
            return None if isinstance(value, _CONSTANTS) else f"{path} is a {type(value).__name__}"
        if not self._is_as_long(value):
            return next(
                filter(None, (self.fault(item, f"{path}[{key!r}]") for key, item in items.items())), None
            )
        inner = _Cutter(self._rows)
        if any(_is_constant(item) or inner.fault(item, path) for item in value):
            self.lists_samples = True
        else:
            self.lists_samples |= inner.lists_samples
            self.is_in_doubt |= inner.is_in_doubt or path != "batch"
        return None

    def _is_as_long(self, value: Any) -> bool:
        return type(value) in (list, tuple) and len(value) == self._rows

    def take(self, value: Any, rows: slice, *, is_top: bool = False) -> Any:
        if is_graph(value):
            return type(value).from_data_list(value[rows])
        if isinstance(value, Tensor | np.ndarray):
            return value[rows] if value.ndim else value
        if (items := items_of(value)) is None:
            return value
        if self._is_as_long(value):
            could_be_fields = not any(
                _is_constant(item) or _Cutter(self._rows).fault(item, "") for item in value
            )
            if not (is_top and could_be_fields):
                return value[rows]
        return with_items(value, {key: self.take(item, rows) for key, item in items.items()})


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or getattr(value, "ndim", None) == 0
