"""Checks of the arguments that configs hand to built-in parts. Each returns the value, ready for use."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

ByStep = float | Callable[[int], float]


def whole_number(name: str, value: Any, minimum: int | None = 1) -> int:
    """`1e9` counts as one: YAML reads it as a float."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole:
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    return int(value)


def finite_number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum:g}, not {value!r}")
    if float(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:g}, not {value!r}")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    if finite_number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Refuses text: YAML 1.2 reads `no` as a string, which would count as true."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return value


def one_of(name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return str(value)


def by_step(
    name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf
) -> Callable[[int], float]:
    """A number or a function of the step, as a function whose every result is checked."""
    checked = partial(finite_number, minimum=minimum, maximum=maximum)
    if not callable(value) or isinstance(value, type):
        constant = checked(name, value)
        return lambda step: constant
    for end in ("initial", "final"):  # a ramp can be refused at once
        if hasattr(value, end):
            checked(f"{name}.{end}", getattr(value, end))
    return lambda step: checked(f"{name} at step {step}", value(step))


def as_list(value: Any) -> list[Any]:
    """Configs may give one item where a list is meant."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def built_loss(name: str, loss: Any) -> Any:
    """Refuses what a config hands over when a nested loss is written as only the outer one may be."""
    if isinstance(loss, str):
        raise ValueError(
            f"{name} is the text {loss!r}, and a nested name is not built: write {{_target_: {loss}}}"
        )
    if isinstance(loss, type) or not callable(loss):
        raise ValueError(f"{name} must be a loss, such as {{_target_: MSELoss}}, not {loss!r}")
    return loss
