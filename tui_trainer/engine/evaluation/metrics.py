"""Brings built-in metrics, users' functions and torchmetrics objects to one form."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tui_trainer.engine.forward import BatchResult
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.errors import Refusal
from tui_trainer.nested import map_tensors
from tui_trainer.run.events import Mode

_MODES_BY_ENDING: dict[str, Mode] = {"loss": "min", "accuracy": "max"}


class Metrics:
    def __init__(self, built: Sequence[Any], specs: Sequence[Any]) -> None:
        """`specs` are the config's entries, from which they were built. Raises ValueError."""
        every = list(map(_adapted, built))
        self.stateful = [metric for metric in every if isinstance(metric, StatefulMetric)]
        self.evaluation = [metric for metric in every if not isinstance(metric, StatefulMetric)]
        self.training = [metric for metric in self.evaluation if not metric.evaluation_only]
        self.names: list[str] = []  # in the config's order
        for index, (metric, spec) in enumerate(zip(every, specs, strict=True)):
            # The earlier one keeps its name, which a run may have logged already.
            is_named = isinstance(spec, Mapping) and "name" in spec
            is_repeated = isinstance(spec, str | Mapping) and spec in specs[:index]
            if metric.name == "loss" or (metric.name in self.names and (is_named or is_repeated)):
                raise ValueError(f"two figures would both be called {metric.name}")
            names = itertools.chain([metric.name], (f"{metric.name}_{n}" for n in itertools.count(2)))
            if (name := next(name for name in names if name not in self.names)) != metric.name:
                metric.name = name
            self.names.append(name)
        self._has_warned = False
        self.modes = dict(_MODES_BY_ENDING)
        self.modes.update((metric.name, metric.mode) for metric in every if metric.mode)

    def require_output(self) -> None:
        """For an evaluation's batch that gave none."""
        if name := next((one.name for one in (*self.evaluation, *self.stateful) if one.needs_output), None):
            raise Refusal(f"the metric {name} needs the step function to return `output` and `target`")

    def do_without_output(self, warn: Callable[[str], None]) -> None:
        """For a training batch that gave none, as a detection model's does."""
        if not self._has_warned and (names := [one.name for one in self.training if one.needs_output]):
            self._has_warned = True
            warn(f"no `output` in training, so only evaluations that give one log {', '.join(names)}")

    def mode_of(self, name: str) -> Mode | None:
        known = (self.modes.get(part) for part in reversed(name.split("/")[1:]))
        by_ending = _MODES_BY_ENDING.get(name.rpartition("_")[2])
        return None if name.endswith("/std") else next(filter(None, known), by_ending)


class FunctionMetric:
    """A function of output and target that gives the batch's mean."""

    needs_output = True
    evaluation_only = False

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function
        self.name = _name_of(function)
        self.mode = getattr(function, "mode", None)

    def tally(self, batch: BatchResult) -> Sequence[Any]:
        value = self._function(batch.output, batch.target)
        if isinstance(value, Tensor) and value.numel() != 1:
            raise Refusal(
                f"the metric {self.name} must give the batch's mean, not the shape {list(value.shape)}"
            )
        return (value if isinstance(value, Tensor) else float(value)), batch.count

    def merge(self, a: list[float], b: list[float]) -> list[float]:
        if not a[1] or not b[1]:
            return a if a[1] else b
        return [(a[0] * a[1] + b[0] * b[1]) / (a[1] + b[1]), a[1] + b[1]]

    def value(self, totals: list[float]) -> float:
        return totals[0]


class StatefulMetric:
    """An object with `update`, `compute` and `reset`. Many need a whole set, so only evaluations get it."""

    needs_output = True

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.name = _name_of(metric)
        self.mode: Any = {True: "max", False: "min", None: None}[getattr(metric, "higher_is_better", None)]

    def values(self) -> dict[str, Any]:
        """Floats by name; and what is not made of single numbers, such as a curve, as it came."""
        return dict(_named(self.name, self.metric.compute()))


class StatefulTally:
    """Feeds one evaluation set to the metrics that have `update` and `compute`, each sample once.

    Torchmetrics objects pool their state over the ranks. For any other, rank 0 gets all the outputs.
    """

    def __init__(self, metrics: Sequence[StatefulMetric], ranks: Ranks, device: torch.device) -> None:
        self._metrics, self._ranks, self._device = metrics, ranks, device
        self._everywhere: Sequence[StatefulMetric] = metrics if ranks.size == 1 else []
        self._on_leader: Sequence[StatefulMetric] = []
        self._is_sorted = ranks.size == 1 or not metrics
        self.curves: dict[str, Any] = {}  # on the leader, after `values`: the results that are not numbers
        for stateful in metrics:
            stateful.metric.reset()

    def add(self, result: BatchResult | None) -> None:
        """On all ranks. None from one that has no share in this batch."""
        if not self._is_sorted:
            self._sort(all(self._ranks.gather(result is not None)))
        if result is not None:
            for stateful in self._everywhere:
                stateful.metric.update(result.output, result.target)
        if self._on_leader:
            own = result and map_tensors((result.output, result.target), lambda tensor: tensor.to("cpu"))
            for pair in filter(None, self._ranks.gather(own)):
                for stateful in self._on_leader if self._ranks.leads else ():
                    stateful.metric.update(*map_tensors(pair, lambda part: part.to(self._device)))

    def values(self) -> dict[str, float]:
        if not self._metrics:
            return {}
        pooled = {stateful: stateful.values() for stateful in self._everywhere}

        def complete() -> dict[str, float]:
            values: dict[str, Any] = {}
            for stateful in self._metrics:
                with _without_pooling(stateful.metric):
                    values |= pooled[stateful] if stateful in pooled else stateful.values()
            self.curves = {name: value for name, value in values.items() if not isinstance(value, float)}
            return {name: value for name, value in values.items() if name not in self.curves}

        return self._ranks.share(complete)

    def _sort(self, all_have_a_batch: bool) -> None:
        """A rank without a batch has a state of another shape, which torchmetrics cannot pool."""
        self._everywhere = [one for one in self._metrics if all_have_a_batch and _pools_itself(one.metric)]
        self._on_leader = [one for one in self._metrics if one not in self._everywhere]
        self._is_sorted = True


def _torchmetrics_in(metric: Any) -> list[Any]:
    parts = metric.modules() if isinstance(metric, nn.Module) else ()
    return [part for part in parts if hasattr(part, "distributed_available_fn")]


def _pools_itself(metric: Any) -> bool:
    parts = _torchmetrics_in(metric)
    is_theirs = metric in parts or type(metric).__module__.startswith("torchmetrics.")
    return is_theirs and all(part.sync_on_compute for part in parts)


@contextlib.contextmanager
def _without_pooling(metric: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for part in _torchmetrics_in(metric):
            undo.callback(setattr, part, "distributed_available_fn", part.distributed_available_fn)
            part.distributed_available_fn = lambda: False
        yield


def _adapted(metric: Any) -> Any:
    if all(hasattr(metric, method) for method in ("update", "compute", "reset")):
        return StatefulMetric(metric)
    return metric if hasattr(metric, "tally") else FunctionMetric(metric)


def _name_of(metric: Any) -> str:
    while isinstance(metric, functools.partial):
        metric = metric.func
    if isinstance(name := getattr(metric, "name", None) or getattr(metric, "__name__", None), str):
        return name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()


def _named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray):
        numbers = torch.as_tensor(value).flatten().tolist()
        value = numbers[0] if len(numbers) == 1 else numbers
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(f"{name}/{key}" if key != "" else name, item)
    elif isinstance(value, list | tuple) and all(map(_is_number, value)):
        yield from ((f"{name}/{index}", float(item)) for index, item in enumerate(value))
    else:
        yield name, float(value) if _is_number(value) else _with_tensors(value)


def _with_tensors(curve: Any) -> Any:
    """A file with NumPy's arrays in it cannot be loaded safely."""
    if isinstance(curve, list | tuple):
        return [_with_tensors(part) for part in curve]
    return torch.as_tensor(curve) if isinstance(curve, np.ndarray) else curve


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0
