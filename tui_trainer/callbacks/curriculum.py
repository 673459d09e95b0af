"""A value of the data set that moves in stages, such as the length of its sequences."""

import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Subset

from tui_trainer import Callback, Run
from tui_trainer.builtin.arguments import as_list, finite_number, require, whole_number
from tui_trainer.callbacks.arguments import refusal

_ROUNDING = 1e-9  # (0.8 - 0.1) / 0.1 is a little more than 7


class Curriculum(Callback):
    """Moves from `initial` to `final`, by `increment` after every `every_steps` steps.

    The training set and those in `also` get the value as their `attribute`, or through the method of that
    name. It is `done` once a step has trained on the final value.
    """

    def __init__(
        self,
        attribute: str,
        initial: float,
        final: float,
        every_steps: int,
        increment: float = 1,
        also: Any = None,
    ) -> None:
        require("attribute", attribute, isinstance(attribute, str), "a name")
        span = finite_number("final", final) - finite_number("initial", initial)
        is_positive = finite_number("increment", increment) > 0
        require("increment", increment, is_positive, "above 0, also on the way down")
        if not span:
            raise ValueError(f"initial and final are both {final!r}")
        self._attribute, self._initial, self._final = attribute, initial, final
        self._increment = increment if span > 0 else -increment
        self._last_stage = math.ceil(abs(span) / increment - _ROUNDING)
        self._every_steps = whole_number("every_steps", every_steps)
        self._also = as_list(also)
        self.value = initial
        self.done = False

    def setup(self, run: Run) -> None:
        self._datasets = []
        for dataset in (run.dataset, *self._also):
            if not (holders := list(_holders(dataset, self._attribute))):
                kind = type(dataset).__name__
                raise refusal(run, f"the data set {kind} has no attribute `{self._attribute}`")
            self._datasets += holders
        self._give(self._initial)
        run.data_changed()

    def step_end(self, run: Run, applied: bool) -> None:
        run.log(f"{run.callback_name}/{self._attribute}", self.value)
        self.done = self.value == self._final
        stage = run.step // self._every_steps
        value = self._final if stage >= self._last_stage else self._initial + stage * self._increment
        if value != self.value:
            self._give(value)
            run.data_changed()

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "done": self.done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._give(state["value"])
        self.done = state["done"]

    def _give(self, value: float) -> None:
        self.value = value
        for dataset in self._datasets:
            if callable(method := getattr(dataset, self._attribute)):
                method(value)
            else:
                setattr(dataset, self._attribute, value)


def _holders(dataset: Any, attribute: str) -> Iterator[Any]:
    """The data sets that have the attribute, inside any of torch's wrappers."""
    is_own = attribute in dir(dataset)  # a validation share only lends the whole's attributes
    if not is_own and isinstance(dataset, Subset | DataLoader | ConcatDataset):
        for inner in dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from _holders(inner, attribute)
    elif hasattr(dataset, attribute):
        yield dataset
