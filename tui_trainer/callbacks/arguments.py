"""Checks that several callbacks share."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, nn

from tui_trainer.builtin.arguments import whole_number
from tui_trainer.engine.callbacks.run import Run
from tui_trainer.engine.optim.optimizers import needs_closure
from tui_trainer.engine.optim.selection import Selection, parameters_of

Texts = str | Sequence[str] | None
Wholes = int | Sequence[int] | None

_NAMES_SHOWN = 8


def refusal(run: Run, reason: str) -> str:
    """The text for a ValueError, which says which of the config's callbacks it is about."""
    return f"callbacks.{run.callback_name}: {reason}"


def as_list(value: Any) -> list[Any]:
    """Configs may give one item where a list is meant."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def some_of(names: Iterable[str]) -> str:
    remaining = iter(names)
    shown, more = ", ".join(islice(remaining, _NAMES_SHOWN)), sum(1 for _ in remaining)
    return f"{shown} and {more} more" if more else shown


def selection(match: Texts = None, types: Texts = None, ndim: Wholes = None) -> Selection:
    for name, texts in (("match", match), ("types", types)):
        if not all(isinstance(text, str) for text in as_list(texts)):
            raise ValueError(f"{name} must be text or a list of texts, not {texts!r}")
    return Selection(as_list(match), as_list(types), [whole_number("ndim", n, 0) for n in as_list(ndim)])


def parameter_names(model: nn.Module) -> str:
    return some_of(f"{named.name} ({type(named.layer).__name__})" for named in parameters_of(model))


def trainable_parameters(run: Run, chosen: Selection) -> list[Tensor]:
    found = [named.parameter for named in parameters_of(run.model) if chosen.takes(named)]
    if not found:  # frozen ones may be released later
        raise ValueError(refusal(run, f"no trainable parameter fits. There is {parameter_names(run.model)}"))
    return found


def require_one_pass_a_step(run: Run) -> None:
    if needs_closure(run.optimizer):
        name = type(run.optimizer).__name__
        raise ValueError(
            refusal(run, f"{name} compares several passes over a batch, which noise would spoil")
        )
