"""The user's function, called now and then."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from tui_trainer import BatchResult, Context, Run
from tui_trainer.builtin.arguments import whole_number
from tui_trainer.callbacks.arguments import Recurring, refusal
from tui_trainer.callbacks.sharding import is_sharded, whole

_OF_A_BATCH = ("batch", "output", "target")
_OFFERED = ("run", "model", "dataset", "split", *_OF_A_BATCH)


class Periodic(Recurring):
    """Calls `function` with those of run, model, dataset, split, batch, output and target that it names.

    Meanwhile the model is in eval mode and gradients are off. Scalars that it returns are logged as
    SPLIT/KEY. `evaluation_batches` is how many of each evaluation set's first batches it gets, or `all`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        every_steps: int | None = None,
        every_epochs: int | None = None,
        evaluation_batches: int | str | None = None,
    ) -> None:
        if not callable(function):
            raise ValueError(f"function must name one, as in file.py:name, not {function!r}")
        if every_steps is None and every_epochs is None and evaluation_batches is None:
            raise ValueError("give every_steps, every_epochs or evaluation_batches")
        self._function, self._wanted = function, _wanted_arguments(function)
        super().__init__(every_steps, every_epochs)
        self._evaluation_batches = math.inf
        if evaluation_batches != "all":
            self._evaluation_batches = whole_number("evaluation_batches", evaluation_batches or 0, minimum=0)
        if self._evaluation_batches and "dataset" in self._wanted:
            raise ValueError(
                "a function for evaluation batches cannot take `dataset`: evaluation changes nothing"
            )
        self._wants_batch = not self._wanted.isdisjoint(_OF_A_BATCH)
        self._newest: tuple[int, Any, BatchResult] | None = None

    def setup(self, run: Run) -> None:
        if self._epochs and self._wants_batch and _is_stream(run.dataset):
            raise refusal(run, "a stream has no batch left when its epoch ends; use every_steps")

    def start(self, run: Run) -> None:
        self._newest = None
        self._has_shards = any(map(is_sharded, run.model.parameters()))
        if self._has_shards and self._evaluation_batches and "model" in self._wanted:
            reason = "all ranks must run a sharded model together, and one may have no evaluation batch left"
            raise refusal(run, f"the function cannot take `model` with evaluation_batches: {reason}")

    def after_batch(self, run: Run, batch: Any, result: BatchResult, context: Context) -> Any:
        if not context.training:
            is_due = context.split != "quick" and context.batch_index < self._evaluation_batches
            return self._call(run, context.split, batch, result) if is_due else None
        is_due = self._is_due_by_step(run) or self._is_due_by_epoch(run)
        if is_due and self._wants_batch:
            self._newest = run.step, batch, result
        return None

    def state_dict(self) -> Any:
        return self._function.state_dict() if hasattr(self._function, "state_dict") else None

    def load_state_dict(self, state: Any) -> None:
        if hasattr(self._function, "load_state_dict"):
            self._function.load_state_dict(state)

    def _act(self, run: Run) -> None:
        (step, batch, result), self._newest = self._newest or (None, None, None), None
        lacks_batch = self._wants_batch and step != run.step  # its share of a short last batch was empty
        if any(run.gather(lacks_batch)) if self._has_shards else lacks_batch:
            batch = run.example_batch()
            result = run.evaluate(batch)
        before = self._length(run)
        for name, value in self._call(run, "train", batch, result).items():
            try:
                run.log(f"train/{name}", whole(value))
            except (TypeError, ValueError, RuntimeError):
                raise refusal(run, f"`{name}` must be one number, not {value!r:.60}") from None
        if "dataset" in self._wanted:
            self._follow_dataset(run, before)

    def _call(self, run: Run, split: str, batch: Any, result: BatchResult | None) -> Mapping[str, Any]:
        offered = {"run": run, "model": run.model, "dataset": run.dataset, "split": split, "batch": batch}
        if result is not None:
            offered |= {"output": result.output, "target": result.target}
        with run.evaluating():
            scalars = self._function(**{name: offered[name] for name in self._wanted})
        if not isinstance(scalars, Mapping | None):
            kind = type(scalars).__name__
            raise refusal(run, f"the function may return a dict of scalars or nothing, not {kind}")
        return scalars or {}

    def _length(self, run: Run) -> int | None:
        return len(run.dataset) if "dataset" in self._wanted and not _is_stream(run.dataset) else None

    def _follow_dataset(self, run: Run, before: int | None) -> None:
        run.data_changed()
        length = self._length(run)
        if len(set(lengths := run.gather(length))) > 1:
            raise refusal(run, f"the ranks' data sets must stay alike, but have {lengths} samples")
        if length == 0:
            raise refusal(run, "the data set is now empty. Leave a sample, and `run.send('stop')`")
        if length != before and not hasattr(run.dataset, "state_dict"):
            reason = "the data set's length has changed, and it has no state_dict: a resume undoes that"
            run.warn(str(refusal(run, reason)))


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def _wanted_arguments(function: Callable[..., Any]) -> frozenset[str]:
    bound = function.keywords if isinstance(function, partial) else {}
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    wanted = set()
    for name, parameter in signature.parameters.items():
        if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in _OFFERED:
            wanted.add(name)
        elif parameter.default is parameter.empty:
            raise ValueError(f"nothing gives the function its `{name}`. It can take {', '.join(_OFFERED)}")
    return frozenset(wanted)
