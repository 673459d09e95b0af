"""JSON that any parser accepts: non-finite numbers are the strings `nan`, `inf` and `-inf`."""

import math
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def encode(value: object) -> bytes:
    return msgspec.json.encode(_spell_out(msgspec.to_builtins(value)))


def decode(data: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(data, type=kind, strict=False)


def _spell_out(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, str):
        # File names that are not UTF-8 arrive with lone surrogates, which JSON cannot hold.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_spell_out(key): _spell_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return value if _finite_numbers(value) else [_spell_out(item) for item in value]
    return value


def _finite_numbers(values: Any) -> bool:
    try:
        return math.isfinite(sum(values))
    except (TypeError, OverflowError):
        return False
