"""Holds a component's arguments against the signature of its target."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter
from typing import Any

from tui_trainer.config import fields
from tui_trainer.config.building.modules import ALIAS_PREFIX
from tui_trainer.config.errors import did_you_mean
from tui_trainer.config.fields import BadEntry
from tui_trainer.config.reading.paths import OWN_PACKAGE
from tui_trainer.config.scalars import read_number

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_WRAPPERS = frozenset({"Optional", "Union", "None", "NoneType", "class", "Tensor"})
_SEQUENCES = frozenset({"list", "tuple", "List", "Tuple", "Sequence", "Iterable"})


class Arguments:
    """What a target takes. One without a signature takes anything."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self.name: str = getattr(target, "__name__", type(target).__name__)
        module = str(getattr(target, "__module__", ""))
        self.package = "" if module.startswith(ALIAS_PREFIX) else module.partition(".")[0]
        self._parameters = _parameters(target)
        kinds = {parameter.kind for parameter in self._parameters}
        self._takes_any_name = Parameter.VAR_KEYWORD in kinds
        self._takes_any_number = Parameter.VAR_POSITIONAL in kinds
        self._named = {p.name: p for p in self._parameters if p.kind in _BY_NAME}
        self._positional = [p.name for p in self._parameters if p.kind in _BY_POSITION]

    def takes(self, name: str, after: int) -> bool:
        """Whether the keyword may follow this many positional arguments."""
        return name not in self._positional[:after] and (self._takes_any_name or name in self._named)

    def check(self, positional: int, names: Iterable[str]) -> None:
        if positional > len(self._positional) and not self._takes_any_number:
            raise BadEntry(
                fields.ARGS, f"{self.name} takes {len(self._positional)} positional, not {positional}"
            )
        for name in names:
            if name in self._positional[:positional]:
                raise BadEntry(name, f"{self.name} already gets this by position; leave it out")
            if not self.takes(name, positional):
                free = [other for other in self._named if self.takes(other, positional)]
                hint = did_you_mean(name, free) or f"; it takes {', '.join(free) or 'none by name'}"
                raise BadEntry(name, f"{self.name} takes no argument `{name}`{hint}")

    def missing(self, positional: int, names: Collection[str]) -> list[str]:
        required = (p for p in self._parameters if p.default is p.empty and p.kind in _BY_NAME + _BY_POSITION)
        return [
            p.name for p in required if p.name not in self._positional[:positional] and p.name not in names
        ]

    def wants_function(self, name: str) -> bool:
        """Whether a part of ours takes a function here, such as a loss that it wraps."""
        return self.package == OWN_PACKAGE and "Callable" in self._type_names(name)

    def wants_text(self, name: str) -> bool:
        parameter = self._named.get(name)
        return parameter is not None and bool(re.search(r"(^|\| )str( \||$)", str(parameter.annotation)))

    def read(self, name: str, value: Any) -> Any:
        """The value as its parameter means it: "0.1" is a number and `off` a flag where nothing else fits."""
        types = self._type_names(name) - _WRAPPERS
        if isinstance(value, list) and types & _SEQUENCES:
            return [self._read_scalar(name, item, types - _SEQUENCES) for item in value]
        return self._read_scalar(name, value, types - _SEQUENCES)

    def read_positional(self, start: int, values: list[Any]) -> list[Any]:
        names = dict(enumerate(self._positional[start:]))
        return [self.read(names.get(index, ""), value) for index, value in enumerate(values)]

    def _read_scalar(self, name: str, value: Any, types: set[str]) -> Any:
        if not types or not types <= {"bool", "int", "float"}:
            return value
        try:
            if isinstance(value, str):
                is_number = types != {"bool"} and ("bool" not in types or read_number(value) is not None)
                value = _number(value) if is_number else fields.flag(value)
        except ValueError as error:
            # A default only hints at the type, and torch's annotations leave out words such as "same".
            is_certain = self._named[name].annotation is not Parameter.empty and self.package != "torch"
            if (
                is_certain
                or (self.package == "torch" and types == {"bool"})
                or re.fullmatch(r"[-+\d.,eE% ]*", value)
            ):
                raise BadEntry(name, str(error)) from None
        return int(value) if types == {"int"} and self._is_whole(name, value) else value

    def _is_whole(self, name: str, value: Any) -> bool:
        """YAML reads 1e3 as a float."""
        is_annotated = self._named[name].annotation is not Parameter.empty
        return is_annotated and isinstance(value, float) and value.is_integer()

    def _type_names(self, name: str) -> set[str]:
        """From the annotation's text, which needs no evaluating, or else from the default."""
        parameter = self._named.get(name)
        if parameter is None:
            return set()
        if parameter.annotation is not Parameter.empty:
            return set(re.findall(r"\b(\w+)\b(?!\.)", str(parameter.annotation)))
        default = parameter.default
        values = [default, *default] if type(default) in (list, tuple) else [default]
        return {type(value).__name__ for value in values}


def _number(text: str) -> int | float:
    return float(text) if text.lower().lstrip("+-") == "inf" else fields.number(text)


def _parameters(target: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
