"""Checks and messages that several callbacks share."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any

from tui_trainer import Refusal, Run
from tui_trainer.builtin.arguments import as_list, require, whole_number

Texts = str | Sequence[str] | None
Wholes = int | Sequence[int] | None

_NAMES_SHOWN = 8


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
