"""Checks of the arguments that configs hand to built-in parts. Each returns the value, ready for use."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")
ByStep = float | Callable[[int], float]


def require(name: str, value: T, holds: object, wanted: str) -> T:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return value


def whole_number(name: str, value: Any, minimum: int | None = 1) -> int:
    """`1e9` counts as one: YAML reads it as a float."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    require(name, value, is_whole and not isinstance(value, bool), "a whole number")
    return int(require(name, value, minimum is None or value >= minimum, f"at least {minimum}"))


def finite_number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    require(name, value, is_number and math.isfinite(value), "a finite number")
    if not minimum <= value <= maximum:
        bound = f"least {minimum:g}" if value < minimum else f"most {maximum:g}"
        raise ValueError(f"{name} must be at {bound}, not {value!r}")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    return float(require(name, value, finite_number(name, value) > 0, "above 0"))


def flag(name: str, value: bool) -> bool:
    """Refuses text: YAML 1.2 reads `no` as a string, which would count as true."""
    return require(name, value, isinstance(value, bool), "true or false")


def one_of(name: str, value: str, *choices: str) -> str:
    return require(name, value, value in choices, f"one of {', '.join(choices)}")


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
    is_built = callable(loss) and not isinstance(loss, type)
    return require(name, loss, is_built, "a loss, such as {_target_: MSELoss}")
