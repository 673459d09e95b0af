"""Feeds one evaluation set to the metrics that have `update` and `compute`, each sample once."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.nested import map_tensors
from tui_trainer.engine.evaluation.metrics import StatefulMetric
from tui_trainer.engine.forward import BatchResult
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.errors import Refusal


class StatefulTally:
    """Torchmetrics objects pool their state over the ranks. For any other, rank 0 gets all the outputs."""

    def __init__(self, metrics: Sequence[StatefulMetric], ranks: Ranks, hardware: Hardware) -> None:
        self._metrics, self._ranks, self._hardware = metrics, ranks, hardware
        self._everywhere: Sequence[StatefulMetric] = metrics if ranks.size == 1 else []
        self._on_leader: Sequence[StatefulMetric] = []
        self._is_sorted = ranks.size == 1 or not metrics
        self.curves: dict[str, Any] = {}  # on the leader, after `values`: the results that are not numbers
        for stateful in metrics:
            stateful.metric.reset()

    def add(self, result: BatchResult | None) -> None:
        """On all ranks. None from one that has no share in this batch."""
        if self._metrics and result is not None and result.output is None:
            name = self._metrics[0].name
            raise Refusal(f"the metric {name} needs the step function to return `output` and `target`")
        if not self._is_sorted:
            self._sort(all(self._ranks.gather(result is not None)))
        if result is not None:
            for stateful in self._everywhere:
                stateful.metric.update(result.output, result.target)
        if self._on_leader:
            own = result and map_tensors((result.output, result.target), lambda tensor: tensor.to("cpu"))
            for pair in filter(None, self._ranks.gather(own)):
                for stateful in self._on_leader if self._ranks.leads else ():
                    stateful.metric.update(*map_tensors(pair, lambda part: part.to(self._hardware.device)))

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
