"""Checks and messages that several callbacks share."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any

from tui_trainer import Callback, Refusal, Run
from tui_trainer.builtin.arguments import as_list, require, whole_number

Texts = str | Sequence[str] | None
Wholes = int | Sequence[int] | None

_NAMES_SHOWN = 8


class Recurring(Callback):
    """Acts every few steps or epochs. If both periods end with one step, it acts once."""

    def __init__(self, steps: int | None, epochs: int | None) -> None:
        self._steps = None if steps is None else whole_number("every_steps", steps)
        self._epochs = None if epochs is None else whole_number("every_epochs", epochs)

    def step_end(self, run: Run, applied: bool) -> None:
        if self._is_due_by_step(run):
            self._act(run)

    def epoch_end(self, run: Run) -> None:
        if self._is_due_by_epoch(run) and not self._is_due_by_step(run):
            self._act(run)

    def _act(self, run: Run) -> None:
        raise NotImplementedError

    def _is_due_by_step(self, run: Run) -> bool:
        return self._steps is not None and run.step % self._steps == 0

    def _is_due_by_epoch(self, run: Run) -> bool:
        return self._epochs is not None and run.epoch % self._epochs == 0


def refusal(run: Run, reason: str) -> Refusal:
    return Refusal(f"callbacks.{run.callback_name}: {reason}")


def some_of(names: Collection[Any]) -> str:
    shown = ", ".join(map(str, islice(names, _NAMES_SHOWN)))
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def criteria(match: Texts = None, types: Texts = None, ndim: Wholes = None) -> tuple[list[Any], ...]:
    """The arguments of `run.parameters`, from those of a config."""
    for name, texts in (("match", match), ("types", types)):
        require(name, texts, all(isinstance(one, str) for one in as_list(texts)), "text or a list of texts")
    return as_list(match), as_list(types), [whole_number("ndim", n, 0) for n in as_list(ndim)]


def parameter_names(run: Run) -> str:
    layers = {name: run.model.get_submodule(name.rpartition(".")[0]) for name in run.parameters()}
    return some_of([f"{name} ({type(layer).__name__})" for name, layer in layers.items()])
