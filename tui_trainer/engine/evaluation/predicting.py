"""A model's outputs for a set, and the set's targets, with a row for each sample."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tui_trainer.engine.compute.modes import evaluating
from tui_trainer.engine.data.feed import Draw, Feed, size_of
from tui_trainer.engine.evaluation.samples import indices_of
from tui_trainer.engine.forward import BY_TURN, read_result, scores_of, target_keys
from tui_trainer.engine.task import Task
from tui_trainer.errors import Refusal
from tui_trainer.losses import ModelCall
from tui_trainer.nested import batch_length, is_graph, items_of, map_tensors

Keys = tuple[Any, ...]  # the way to a part of an output
Columns = dict[Keys, Any]  # each a tensor or a list, with an item for each sample

_CACHE = "past_key_values"
_THRESHOLDS = {nn.BCEWithLogitsLoss: 0.0, nn.BCELoss: 0.5}


class Rows(NamedTuple):
    """One batch's, on the CPU."""

    indices: Sequence[Any]
    output: Columns
    target: Columns


@dataclass(eq=False)
class Predictor:
    """For one pass. Its first batch decides where outputs come from, and which of their parts are kept."""

    task: Task
    model_input: str
    feed: Feed
    split: str

    def __post_init__(self) -> None:
        self._call = ModelCall(self.task.model, self.model_input)
        self._uses_step = self.task.step_function is not None or self.task.turns is not None

    def __iter__(self) -> Iterator[Rows]:
        done = 0
        with evaluating(self.task.forward):
            for index, draw in enumerate(self.feed):
                output, target = self._run(index, draw) if index else self._run_first(draw)
                count = _count(draw, output)
                if not index:
                    outputs = self._kept("output", output, count)
                    targets = self._kept("target", target, count)
                columns = _picked("output", output, outputs, count), _picked("target", target, targets, count)
                yield Rows(indices_of(self.feed, draw, done, count), *columns)
                done += count
        if not done:
            raise Refusal(f"{self.feed.options.key}: the data set is empty")

    def _run(self, index: int, draw: Draw) -> tuple[Any, Any]:
        task, hardware = self.task, self.task.env.hardware
        batch, context = task.ready_to_evaluate(draw.batch, self.feed.options.key, self.split, index)
        target = _target_of(batch)
        if self._uses_step:
            returned = task.forward.forward(batch, context, task.model)
            if BY_TURN in returned:
                result = read_result(returned, batch, context)
                return scores_of(result.output), target if result.target is None else result.target
            return scores_of(returned.get("output")), returned.get("target", target)
        # A model that gives its own loss may need the labels, as a decoder does for its input.
        hidden = () if task.loss is None else target_keys(batch)
        with hardware.autocast(), hardware.default_device():
            return scores_of(self._call(task.model, batch, hidden)), target

    def _run_first(self, draw: Draw) -> tuple[Any, Any]:
        if self._uses_step:
            spare = draw._replace(batch=map_tensors(draw.batch, copy.deepcopy))  # a step may change its batch
            try:
                output, target = self._run(0, spare)
                if any(_parts(output, _count(draw, output)).values()):
                    return output, target
                lack = "returns no `output` with a row for each sample"
            except Exception as error:
                if _target_of(draw.batch) is not None or isinstance(error, torch.OutOfMemoryError):
                    raise
                lack = f"fails without labels ({type(error).__name__}: {error})"
            if self.task.turns is not None and type(self.task.model).forward is torch.nn.Module.forward:
                raise Refusal(f"the step function {lack}, and the model has no `forward` to call without it")
            self._uses_step = False
            self.task.env.warn(f"the step function {lack}, so the model is called without it")
        return self._run(0, draw)

    def _kept(self, name: str, value: Any, count: int) -> list[Keys]:
        parts = _parts(value, count)
        kept = [keys for keys, has_rows in parts.items() if has_rows]
        others = [
            f"{_named(name, keys)} {list(_at(value, keys).shape)}" for keys in parts if keys not in kept
        ]
        if name == "output" and not kept:
            raise Refusal(
                f"for a batch of {count} the model gives {', '.join(others) or 'no tensor with dimensions'}, "
                "and nothing with a row for each sample. A step function can return that as `output`"
            )
        if others:
            self.task.env.warn(f"left out, having no row for each of {count} samples: {', '.join(others)}")
        return kept


def class_picker(
    loss: Any, training_batch: Callable[[], Any], rows: Rows
) -> Callable[[Tensor], Tensor] | None:
    """What turns scores into classes, if they are a classifier's. The set at hand may have no labels."""
    scores, *others = rows.output.values()
    if others or not isinstance(scores, Tensor) or not scores.is_floating_point() or scores.ndim > 2:
        return None
    if scores[0].numel() == 1:
        threshold = _THRESHOLDS.get(type(loss))
        return None if threshold is None else lambda scores: (scores.flatten() > threshold).long()
    if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        candidates = (_target_of(training_batch()), rows.target.get(()))
        labels = next((one for one in candidates if isinstance(one, Tensor)), None)
        if labels is None or labels.is_floating_point() or labels.shape[1:].numel() != 1:
            return None
    return functools.partial(torch.argmax, dim=1)


def _target_of(batch: Any) -> Any:
    """None without labels, where training would take the input itself."""
    if isinstance(batch, list | tuple):
        target = batch[1] if len(batch) > 1 else None
        return list(target) if type(target) is tuple else target  # as `zip` collates samples
    if is_graph(batch):
        return getattr(batch, "y", None)
    return next((batch[key] for key in target_keys(batch)), None)


def _count(draw: Draw, output: Any) -> int:
    """A graph's rows may be its nodes."""
    return (is_graph(draw.batch) and batch_length(output)) or (draw.size or size_of(draw.batch)).samples


def _parts(value: Any, count: int, keys: Keys = ()) -> dict[Keys, bool]:
    """Whether each part has a row for each sample. Single numbers and caches are no parts."""
    if isinstance(value, Tensor | np.ndarray):
        return {keys: len(value) == count} if value.ndim else {}
    if _lists_samples(value, count):
        return {keys: True}
    parts: dict[Keys, bool] = {}
    for key, item in _items(value).items():
        parts |= {} if key == _CACHE else _parts(item, count, (*keys, key))
    return parts


def _lists_samples(value: Any, count: int) -> bool:
    """Not a model's several outputs, which may happen to be as many as the samples."""
    if type(value) not in (list, tuple) or len(value) != count:
        return False
    batched = [item.shape[:1] == (count,) for item in value if isinstance(item, Tensor)]
    if len(batched) < count:
        return not batched
    return not any(batched) if type(value) is tuple else count == 1 or not all(batched)


def _items(value: Any) -> Mapping[Any, Any]:
    return value._asdict() if hasattr(value, "_asdict") else items_of(value) or {}


def _at(value: Any, keys: Keys) -> Any:
    return functools.reduce(lambda whole, key: _items(whole).get(key), keys, value)


def _named(name: str, keys: Keys) -> str:
    return name + "".join(f"[{key!r}]" for key in keys)


def _picked(name: str, value: Any, kept: list[Keys], count: int) -> Columns:
    columns = {keys: _at(value, keys) for keys in kept}
    for keys, column in columns.items():
        if not (getattr(column, "ndim", 0) or type(column) in (list, tuple)) or len(column) != count:
            raise Refusal(
                f"{_named(name, keys)} had a row for each sample of the first batch, but not of a later one. "
                f"A step function can return the right part as `{name}`"
            )
    return {keys: _plain(column) for keys, column in columns.items()}


def _plain(value: Any) -> Any:
    """A copy that `torch.load` reads safely. A view would keep all of its tensor alive."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True).as_subclass(Tensor)
    if isinstance(value, np.ndarray | np.generic):
        is_numbers = value.ndim and value.dtype.kind in "biufc"
        return torch.from_numpy(np.array(value)) if is_numbers else _plain(value.tolist())
    if type(value) in (list, tuple):
        return [_plain(item) for item in value]
    if items_of(value) is not None:
        return {key: _plain(item) for key, item in _items(value).items()}
    return value if type(value) in (type(None), bool, int, float, str, bytes) else str(value)
