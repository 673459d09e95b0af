"""The kinds of value that settings have, each with the spellings that it accepts."""

import math
import re
import unicodedata
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from tui_trainer.config.scalars import describe, is_scalar, read_flag, read_number

TARGET = "_target_"
REF = "_ref_"
ARGS = "_args_"
PARTIAL = "_partial_"
RECURSIVE = "_recursive_"
# Hydra's `_convert_` asks for plain containers, which are all that we pass.
SPECIAL_KEYS = (TARGET, ARGS, PARTIAL, RECURSIVE, "_convert_")

_LONGEST_NAME_BYTES = 200


class BadEntry(ValueError):
    """A fault in one entry of the mapping that is being checked."""

    def __init__(self, key: object, message: str) -> None:
        super().__init__(message)
        self.key = key


class UnknownKey(BadEntry):
    def __init__(self, key: object, known: list[str]) -> None:
        super().__init__(key, "unknown key")
        self.known = known


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {} if value is None else value
        for key in value:
            if key not in cls.model_fields:
                raise UnknownKey(key, list(cls.model_fields))
        return value


def is_spec(value: object) -> bool:
    """Whether it says how to get an object, and so is no plain value or live object."""
    return isinstance(value, dict) and (TARGET in value or REF in value)


def number(value: Any) -> int | float:
    found = read_number(value)
    if found is None:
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
    found = read_flag(value)
    if found is None:
        raise ValueError(f"must be true or false, not {describe(value)}")
    return found


def text(value: Any) -> str:
    if value is None or not is_scalar(value):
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
    if is_scalar(value):
        raise ValueError(f"must be a target's name or a mapping with {TARGET}, not {describe(value)}")
    if type(value) is dict and not is_spec(value):
        near = [key for key in value if str(key).strip("_").lower() == "target"]
        raise ValueError(f"needs a {TARGET}" + (f" (it has `{near[0]}`)" if near else ""))
    return value


def optimizer(value: Any) -> Any:
    spec = called_at_once(value)
    if not is_spec(spec):
        return spec
    for key in ("lr", "weight_decay"):
        if key in spec and is_scalar(spec[key]):
            try:
                spec[key] = float(number(spec[key]))
            except ValueError as error:
                raise BadEntry(key, str(error)) from None
            if spec[key] < 0:
                raise BadEntry(key, f"must be at least 0, not {spec[key]}")
    return spec


def called_at_once(value: Any) -> Any:
    """Hydra's users defer an optimizer until there are parameters for it. We supply those ourselves."""
    spec = component(value)
    return {key: item for key, item in spec.items() if key != PARTIAL} if is_spec(spec) else spec


def lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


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


def shorthand(key: str) -> Callable[[Any], Any]:
    """Lets a mapping be written as the value of its main key."""
    return lambda value: value if value is None or isinstance(value, dict | Section) else {key: value}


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
AnyCase = BeforeValidator(lower_case)
