"""The kinds of value that a config holds, and the spellings that each accepts."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, WithJsonSchema

KeyPath = tuple[Any, ...]
Scalar = str | int | float | bool | None

TARGET = "_target_"
REF = "_ref_"
VALUE = "_value_"
ARGS = "_args_"
PARTIAL = "_partial_"
RECURSIVE = "_recursive_"
# Hydra's `_convert_` asks for plain containers, which are all that we pass.
SPECIAL_KEYS = (TARGET, ARGS, PARTIAL, RECURSIVE, "_convert_")

_LONGEST_NAME_BYTES = 200
_LONGEST_NUMBER = 250  # longer ones overflow a float
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# YAML 1.2's core schema, plus `1_000`.
_SCALARS: dict[str, Callable[[str], Scalar]] = {
    r"|~|null|Null|NULL": lambda _: None,
    r"true|True|TRUE": lambda _: True,
    r"false|False|FALSE": lambda _: False,
    rf"[-+]?{_DIGITS}": int,
    r"0x[0-9a-fA-F]+|0o[0-7]+": lambda text: int(text, 0),
    rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?": float,
    r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)": lambda text: float(text.replace(".", "")),
}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class BadEntry(ValueError):
    """A fault in one entry of the mapping that is being checked. An unknown key comes with the known ones."""

    def __init__(self, key: object, message: str, known: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.key, self.known = key, known


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """A mapping's or a list's, by key or index. Anything else has none."""
    return value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())


def map_items(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A new mapping or list of `change(key, item)`. Anything else is returned as it is."""
    if isinstance(value, dict):
        return {key: change(key, item) for key, item in value.items()}
    return [change(*pair) for pair in enumerate(value)] if isinstance(value, list) else value


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    for key, item in items_of(value):
        yield from walk(item, (*path, key))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_spec(value: object) -> bool:
    """Whether it says how to get an object, and so is no plain value or live object."""
    return isinstance(value, dict) and (TARGET in value or REF in value or VALUE in value)


def describe(value: object) -> str:
    """A value as an error message shows it."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Scalar):
        return repr(value)
    return "a mapping" if isinstance(value, dict) else f"a {type(value).__name__}"


def read_scalar(text: str) -> Scalar:
    """The value of an unquoted scalar."""
    for pattern, read in _SCALARS.items():
        if len(text) <= _LONGEST_NUMBER and re.fullmatch(pattern, text):
            return read(text)
    return text


def read_number(value: object) -> int | float | None:
    """The number that `value` is or spells, if any."""
    number = read_scalar(value.strip()) if isinstance(value, str) else value
    return number if isinstance(number, int | float) and not isinstance(number, bool) else None


def read_flag(value: object) -> bool | None:
    """The flag that `value` is or spells, if any."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int) else None


def number(value: Any) -> int | float:
    if (found := read_number(value)) is None:
        has_comma = isinstance(value, str) and re.fullmatch(r"[-+\d.eE]*\d,\d[\d,.eE+-]*", value)
        hint = " (write 0.5 for a half and 1000 or 1_000 for a thousand)" if has_comma else ""
        raise ValueError(f"must be a number, not {describe(value)}{hint}")
    if not math.isfinite(found):
        raise ValueError(f"must be a finite number, not {found}")
    return found


def whole_number(value: Any) -> int:
    found = number(value)
    if found != int(found):
        raise ValueError(f"must be a whole number, not {found}")
    return int(found)


def flag(value: Any) -> bool:
    if (found := read_flag(value)) is None:
        raise ValueError(f"must be true or false, not {describe(value)}")
    return found


def text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"must be text, not {describe(value)}")
    return value if isinstance(value, str) else describe(value)


def folder_name(value: Any) -> str:
    name = re.sub(r"[/\\\x00-\x1f\x7f-\x9f]", "-", unicodedata.normalize("NFC", text(value).strip()))
    name = name.encode(errors="replace")[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    if not name.strip("."):
        raise ValueError(f"{describe(value)} cannot name a folder")
    return name


def component(value: Any) -> Any:
    """A spec, or a live object as it is."""
    if isinstance(value, str) and value.strip():
        return {TARGET: value.strip()}
    if isinstance(value, Scalar):
        raise ValueError(f"must be a target's name or a mapping with {TARGET}, not {describe(value)}")
    if type(value) is dict and not is_spec(value):
        near = [key for key in value if str(key).strip("_").lower() == "target"]
        raise ValueError(f"needs a {TARGET}" + (f" (it has `{near[0]}`)" if near else ""))
    return value


def called_at_once(value: Any) -> Any:
    """Hydra's users defer an optimizer until there are parameters for it. We supply those ourselves."""
    spec = component(value)
    return {key: item for key, item in spec.items() if key != PARTIAL} if is_spec(spec) else spec


def optimizer(value: Any) -> Any:
    if not is_spec(spec := called_at_once(value)):
        return spec
    numbers = {key: spec[key] for key in ("lr", "weight_decay") if isinstance(spec.get(key, ()), Scalar)}
    return spec | TypeAdapter(dict[str, NonNegative]).validate_python(numbers)


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def named(value: Any) -> Any:
    """A mapping by name, in which null drops an entry."""
    if isinstance(value, list) or is_spec(value):
        raise ValueError("must be a mapping that gives each entry a name, such as `my_name: {...}`")
    if not isinstance(value, dict):
        return {} if value is None else value
    return {str(name): item for name, item in value.items() if item is not None}


COMPONENT_SCHEMA = WithJsonSchema({"$comment": "component"})  # filled in by json_schema()

Flag = Annotated[bool, BeforeValidator(flag)]
Text = Annotated[str, BeforeValidator(text)]
Number = Annotated[float, BeforeValidator(number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Texts = Annotated[list[Text], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
Wholes = Annotated[list[Whole], BeforeValidator(as_list, json_schema_input_type=list[Whole] | Whole)]
Component = Annotated[Any, BeforeValidator(component), COMPONENT_SCHEMA]
Optimizer = Annotated[Any, BeforeValidator(optimizer), COMPONENT_SCHEMA]
Scheduler = Annotated[Any, BeforeValidator(called_at_once), COMPONENT_SCHEMA]
Components = Annotated[dict[str, Component | None], BeforeValidator(named)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
