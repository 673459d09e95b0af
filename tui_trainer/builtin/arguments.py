"""Checks of the arguments that configs hand to built-in parts. Each returns the value, ready for use."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any


def whole_number(name: str, value: Any, minimum: int | None = 1) -> int:
    """`1e9` counts as one: YAML reads it as a float."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole:
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    return int(value)


def finite_number(name: str, value: Any, minimum: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum:g}, not {value!r}")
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

    def checked(label: str, number: Any) -> float:
        if finite_number(label, number, minimum) > maximum:
            raise ValueError(f"{label} must be at most {maximum:g}, not {number!r}")
        return float(number)

    if not callable(value) or isinstance(value, type):
        constant = checked(name, value)
        return lambda step: constant
    for end in ("initial", "final"):  # a ramp can be refused at once
        if hasattr(value, end):
            checked(f"{name}.{end}", getattr(value, end))
    return lambda step: checked(f"{name} at step {step}", value(step))
