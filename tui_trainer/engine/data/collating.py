"""How many samples a batch holds, which is what `count` is unless the step or the loss gives it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from tui_trainer.nested import is_graph, items_of, leaves, named_tensors


class Size(NamedTuple):
    samples: int
    is_clear: bool = True


class Collated(NamedTuple):
    batch: Any
    size: Size


class Collate:
    """A collate function that also sizes its batch, as only here the samples can be compared with it."""

    def __init__(self, function: Callable[[Any], Any], *, of_samples: bool) -> None:
        """Without `of_samples`, the function gets a batch that the data set has formed."""
        self._function, self._of_samples = function, of_samples

    def __call__(self, items: Any) -> Collated:
        samples = list(items) if self._of_samples and isinstance(items, list) else ()
        try:
            batch = self._function(items)
        except StopIteration as stop:
            raise RuntimeError("the collate function raised StopIteration") from stop
        return Collated(batch, size_of(batch, samples))


def size_of(batch: Any, samples: Sequence[Any] = ()) -> Size:
    """The first tensor's first dimension, unless the samples come as a list, as graphs or sequence-first."""
    first, lists = _first(batch) or (None, [])
    if first is None:
        return Size(len(samples) or 1, is_clear=bool(samples) or is_graph(batch))
    if not isinstance(first, Tensor):
        return Size(int(first.batch_sizes[0]) if isinstance(first, PackedSequence) else first.num_graphs)
    rows, count = first.shape[0], len(samples)
    if rows == count:
        return Size(rows)
    if not samples:
        return _by_shapes(batch, first)
    is_listed = any(len(items) == count and _are_alike(items) for items in lists)
    if _joins(first, samples) and not (is_listed and count == 1):
        return Size(rows, is_clear=_first_dimensions(batch) == {rows})
    if is_listed or first.shape[1:2] == (count,):
        return Size(count)
    guess = _by_shapes(batch, first).samples
    return Size(guess, is_clear=guess != rows)


def _first(value: Any) -> tuple[Any, list[Sequence[Any]]] | None:
    """The first thing that has a number of rows, and the lists that lead to it."""
    if isinstance(value, Tensor):
        return (value, []) if value.ndim else None
    if isinstance(value, PackedSequence) or is_graph(value):
        return (value, []) if hasattr(value, "batch_sizes") or hasattr(value, "num_graphs") else None
    for item in (items_of(value) or {}).values():
        if (found := _first(item)) is not None:
            return found[0], [value, *found[1]] if type(value) in (list, tuple) else found[1]
    return None


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _are_alike(items: Sequence[Any]) -> bool:
    return len({(type(item), getattr(item, "ndim", 0), getattr(item, "dtype", 0)) for item in items}) == 1


def _joins(tensor: Tensor, samples: Sequence[Any]) -> bool:
    """Whether its rows are the samples or their rows, as after dropping, repeating or concatenating some."""
    arrays = ((leaf for _, leaf in leaves(sample) if _is_array(leaf)) for sample in samples)
    shapes = [tuple(first.shape) for each in arrays if (first := next(each, None)) is not None]
    stacked = set(shapes) == {tensor.shape[1:]}
    concatenated = (sum(shape[0] for shape in shapes), *shapes[0][1:]) == tensor.shape if shapes else False
    return stacked or concatenated


def _by_shapes(batch: Any, first: Tensor) -> Size:
    """Without the samples, only what the batch's own parts agree on can tell."""
    rows, dimensions = first.shape[0], _first_dimensions(batch)
    fields = (items_of(batch) or {}).values()
    lengths = {len(field) for field in fields if type(field) in (list, tuple) or _is_array(field)}
    common = lengths.pop() if len(lengths) == 1 else rows
    if dimensions == {rows}:
        return Size(rows, is_clear=common == rows)
    if common != rows and len(fields) > 1:
        return Size(common)
    if first.ndim > 1 and dimensions == {rows, columns := first.shape[1]}:
        shapes = (tensor.shape for _, tensor in named_tensors(batch) if tensor.ndim)
        if all(columns in shape[:2] for shape in shapes):
            return Size(columns)
    return Size(rows, is_clear=False)


def _first_dimensions(batch: Any) -> set[int]:
    return {tensor.shape[0] for _, tensor in named_tensors(batch) if tensor.ndim}
