"""Brings built-in metrics, users' functions and torchmetrics objects to one form."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from tui_trainer.config import Config
from tui_trainer.engine.forward import BatchResult
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Mode

_MODES_BY_ENDING: dict[str, Mode] = {"loss": "min", "accuracy": "max"}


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

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.name = _name_of(metric)
        self.mode: Any = {True: "max", False: "min", None: None}[getattr(metric, "higher_is_better", None)]

    def values(self) -> dict[str, float]:
        computed = self.metric.compute()
        named = computed if isinstance(computed, Mapping) else {"": computed}
        values: dict[str, float] = {}
        for key, value in named.items():
            name = f"{self.name}/{key}" if key else self.name
            if isinstance(value, Tensor) and value.numel() != 1:
                values |= {f"{name}/{index}": item for index, item in enumerate(value.flatten().tolist())}
            else:
                values[name] = float(value)
        return values


class Metrics:
    def __init__(self, config: Config, built: Sequence[Any]) -> None:
        self.stateful = [StatefulMetric(metric) for metric in built if _is_stateful(metric)]
        others = [metric for metric in built if not _is_stateful(metric)]
        self.evaluation = [
            metric if hasattr(metric, "tally") else FunctionMetric(metric) for metric in others
        ]
        self.training = [metric for metric in self.evaluation if not metric.evaluation_only]
        every = [*self.evaluation, *self.stateful]
        self.names: list[str] = [metric.name for metric in every]
        if twice := [name for name in self.names if [*self.names, "loss"].count(name) > 1]:
            raise config.error("metrics", f"two figures would both be called {twice[0]}")
        self.modes = dict(_MODES_BY_ENDING)
        self.modes.update((metric.name, metric.mode) for metric in every if metric.mode)

    def mode_of(self, name: str) -> Mode | None:
        known = (self.modes.get(part) for part in reversed(name.split("/")[1:]))
        by_ending = _MODES_BY_ENDING.get(name.rpartition("_")[2])
        return None if name.endswith("/std") else next(filter(None, known), by_ending)


def _is_stateful(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _name_of(metric: Any) -> str:
    while isinstance(metric, functools.partial):
        metric = metric.func
    if isinstance(name := getattr(metric, "name", None) or getattr(metric, "__name__", None), str):
        return name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()
