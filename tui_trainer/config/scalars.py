"""How text becomes a number, a flag or null: YAML 1.2's core schema, plus `1_000`."""

import re

Scalar = str | int | float | bool | None

MISSING = "???"  # Hydra's mark for a value that is still to be given

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NON_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_LONGEST_NUMBER = 250  # longer ones overflow a float
_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_scalar(text: str) -> Scalar:
    """The value of an unquoted scalar."""
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _PREFIXED_INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def read_number(value: object) -> int | float | None:
    """The number that `value` is or spells, if any."""
    number = read_scalar(value.strip()) if isinstance(value, str) else value
    return number if isinstance(number, int | float) and not isinstance(number, bool) else None


def read_flag(value: object) -> bool | None:
    """The flag that `value` is or spells, if any."""
    if isinstance(value, str):
        spelled = _FLAGS.get(value.strip().lower())
        return spelled if spelled is not None else {"0": False, "1": True}.get(value.strip())
    return bool(value) if isinstance(value, int) and value in (0, 1) else None


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def describe(value: object) -> str:
    """A value as an error message shows it."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if is_scalar(value):
        return repr(value)
    return "a mapping" if isinstance(value, dict) else f"a {type(value).__name__}"
