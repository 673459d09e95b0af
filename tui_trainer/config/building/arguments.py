"""Holds a component's arguments against the signature of its target."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter
from typing import Any

from tui_trainer.config.building.modules import ALIAS_PREFIX
from tui_trainer.config.errors import did_you_mean
from tui_trainer.config.reading.paths import OWN_PACKAGE
from tui_trainer.config.values import ARGS, BadEntry, flag, number, read_number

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
        try:
            self._parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            self._parameters = list(inspect.signature(lambda *_, **__: None).parameters.values())
        self._kinds = {parameter.kind for parameter in self._parameters}
        self._named = {p.name: p for p in self._parameters if p.kind in _BY_NAME}
        self._positional = [p.name for p in self._parameters if p.kind in _BY_POSITION]

    def takes(self, name: str, after: int) -> bool:
        """Whether the keyword may follow this many positional arguments."""
        is_known = name in self._named or Parameter.VAR_KEYWORD in self._kinds
        return is_known and name not in self._positional[:after]

    def check(self, positional: int, names: Iterable[str]) -> None:
        if positional > len(self._positional) and Parameter.VAR_POSITIONAL not in self._kinds:
            raise BadEntry(ARGS, f"{self.name} takes {len(self._positional)} positional, not {positional}")
        for name in names:
            if name in self._positional[:positional]:
                raise BadEntry(name, f"{self.name} already gets this by position; leave it out")
            if not self.takes(name, positional):
                free = [other for other in self._named if self.takes(other, positional)]
                hint = did_you_mean(name, free) or f"; it takes {', '.join(free) or 'none by name'}"
                raise BadEntry(name, f"{self.name} takes no argument `{name}`{hint}")

    def missing(self, positional: int, names: Collection[str]) -> list[str]:
        required = (p for p in self._parameters if p.default is p.empty and p.kind in _BY_NAME + _BY_POSITION)
        given = {*self._positional[:positional], *names}
        return [p.name for p in required if p.name not in given]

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
        is_annotated = self._named[name].annotation is not Parameter.empty
        try:
            if isinstance(value, str):
                is_number = types != {"bool"} and ("bool" not in types or read_number(value) is not None)
                value = _number(value) if is_number else flag(value)
        except ValueError as error:
            # A default only hints at the type, and torch's annotations leave out words such as "same".
            is_certain = types == {"bool"} if self.package == "torch" else is_annotated
            if is_certain or re.fullmatch(r"[-+\d.,eE% ]*", value):
                raise BadEntry(name, str(error)) from None
        is_whole = isinstance(value, float) and value.is_integer()  # YAML reads 1e3 as a float
        return int(value) if types == {"int"} and is_annotated and is_whole else value

    def _type_names(self, name: str) -> set[str]:
        """From the annotation's text, which needs no evaluating, or else from the default."""
        if (parameter := self._named.get(name)) is None:
            return set()
        if parameter.annotation is not Parameter.empty:
            return set(re.findall(r"\b(\w+)\b(?!\.)", str(parameter.annotation)))
        default = parameter.default
        values = [default, *default] if type(default) in (list, tuple) else [default]
        return {type(value).__name__ for value in values}


def _number(text: str) -> int | float:
    return float(text) if text.lower().lstrip("+-") == "inf" else number(text)
