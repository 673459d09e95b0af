"""Builds the objects that a config describes, holding their arguments against their targets' signatures."""

import copy
import inspect
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from pathlib import Path
from types import FunctionType
from typing import Any, Self

from tui_trainer.config import values
from tui_trainer.config.building.modules import ALIAS_PREFIX
from tui_trainer.config.building.targets import LIBRARIES, NotFound, Targets, user_file
from tui_trainer.config.config import Config, is_under
from tui_trainer.config.errors import did_you_mean
from tui_trainer.config.reading.paths import OWN_PACKAGE
from tui_trainer.config.sections import EvalSet, Section
from tui_trainer.config.values import (
    ARGS,
    PARTIAL,
    RECURSIVE,
    REF,
    TARGET,
    VALUE,
    BadEntry,
    is_spec,
    read_flag,
)

Injector = Callable[[Any, dict[str, Any]], Mapping[str, Any]]

_OPTIMIZER_KEY = re.compile(r"optimizer|(groups|turns)\..+\.optimizer")
_BUILD_ORDER = ("vars", "data", "model", "optimizer", "scheduler")
_BAD_ARGUMENT_ERRORS = (ValueError, TypeError, AssertionError, FileNotFoundError)
_WRAPPERS = frozenset({"Optional", "Union", "None", "NoneType", "class", "Tensor"})
_SEQUENCES = frozenset({"list", "tuple", "List", "Tuple", "Sequence", "Iterable"})


class Builder:
    """`key` is always the spec's dotted key, by which errors find their file and line."""

    def __init__(
        self, config: Config, short_names: Mapping[str, str], namespaces: Sequence[str], copies: Path | None
    ) -> None:
        self._config = config
        self._targets = Targets(short_names, namespaces, config.source_names, copies)
        self._provided: dict[str, Any] = {}
        self._vars_under_way: list[str] = []
        self._injector: Injector = lambda target, keywords: {}

    def check_targets(self) -> None:
        """Imports every target and checks the names of its arguments. Nothing is built."""
        for name, value in self._config.settings:
            self._check(value, name)

    def resolve(self, spec: Any, key: str) -> Any:
        """The class or function that the spec names, not called. A live object is returned as it is."""
        if not is_spec(spec) or self._config.is_live(spec):
            return spec
        if REF in spec:
            return self._referenced(spec[REF], key)
        if VALUE in spec:
            return self._find(spec[VALUE], key)
        target = spec[TARGET]
        found = self._find(target, key) if isinstance(target, str) else self.build(target, f"{key}.{TARGET}")
        if not callable(found):
            kind = values.describe(found)
            raise self._config.error(key, f"its target is {kind}, not a class or a function")
        return found

    def build(self, spec: Any, key: str, /, *args: Any, **defaults: Any) -> Any:
        """Calls the target with `args` first. `defaults` fill keywords that it takes and the spec lacks."""
        if not self._has_target(spec):
            found = self.resolve(spec, key)
            is_deferred = args and isinstance(found, partial | FunctionType)
            return self._make(_Call(found, list(args), {}), key) if is_deferred else found
        call = self._prepared(spec, key, args)
        keywords = {name: value for name, value in defaults.items() if call.takes(name)} | call.keywords
        call.keywords = {**self._injector(call.target, keywords), **keywords}
        return call.deferred() if read_flag(spec.get(PARTIAL)) else self._make(call, key)

    def build_callable(self, spec: Any, key: str) -> Any:
        """A class is instantiated. A function is not called, but bound with the spec's other keys."""
        target = self.resolve(spec, key)
        if not self._has_target(spec):
            return target
        if isinstance(target, type):
            return self.build(spec | {PARTIAL: False}, key)
        call = self._prepared(spec, key, ())
        return call.deferred() if call.args or call.keywords else target

    def wants_parameters(self, spec: Any, key: str) -> bool:
        """Whether an optimizer gets them from us. One that the config hands the model finds its own."""
        if not self._has_target(spec) or isinstance(spec.get("params", ()), values.Scalar):
            return True
        return not is_spec(spec[TARGET]) and _Call(self.resolve(spec, key), [], {}).first not in spec

    def provide(self, name: str, built: Any) -> None:
        """Makes an object known to `_ref_`."""
        self._provided[name] = built

    def build_vars(self) -> dict[str, Any]:
        """Each is built once, however often this is called."""
        return {name: self._var(name) for name in self._config.settings.vars}

    def injecting(self, injector: Injector) -> Self:
        """A builder whose every component gets further keywords from `injector(target, keywords)`."""
        other = copy.copy(self)
        other._injector = injector
        return other

    def user_files(self) -> list[Path]:
        """The user's own Python files that the targets have imported so far, or their copies if those ran."""
        return self._targets.user_files()

    def _has_target(self, value: Any) -> bool:
        return is_spec(value) and TARGET in value and not self._config.is_live(value)

    def _find(self, name: str, key: str) -> Any:
        try:
            return self._targets.find(name.strip())
        except NotFound as error:
            raise self._config.error(key, str(error)) from None

    def _check(self, value: Any, key: str) -> None:
        if self._config.is_live(value):
            return
        if is_spec(value) and VALUE in value:
            self.resolve(value, key)
        elif self._has_target(value) and not is_spec(value[TARGET]):  # else it is not there until it is built
            gets_parameters = _OPTIMIZER_KEY.fullmatch(key) and self.wants_parameters(value, key)
            self._as_written(value, key, [None] if gets_parameters else [])
        if is_spec(value) and not read_flag(value.get(RECURSIVE, True)):
            return
        for name, item in value if isinstance(value, Section) else values.items_of(value):
            self._check(item, key if isinstance(value, EvalSet) and name == "dataset" else f"{key}.{name}")

    def _as_written(self, spec: dict[str, Any], key: str, first: Sequence[Any]) -> "_Call":
        """With the spec's arguments, checked and read, after the positional ones that we supply."""
        own, is_live = spec.get(ARGS, []), self._config.is_live
        keywords = {name: value for name, value in spec.items() if name not in values.SPECIAL_KEYS}
        call = _Call(self.resolve(spec, key), [*first, *own], keywords)
        try:
            call.check()
            call.read(untouched=len(call.args) if is_live(own) else len(first), is_live=is_live)
        except BadEntry as error:
            raise self._config.error(f"{key}.{error.key}", str(error)) from None
        return call

    def _prepared(self, spec: dict[str, Any], key: str, first: Sequence[Any]) -> "_Call":
        """With the components among its arguments built."""
        call = self._as_written(spec, key, first)
        if read_flag(spec.get(RECURSIVE, True)):
            if not self._config.is_live(spec.get(ARGS, [])):
                call.args[len(first) :] = self._nested(call.args[len(first) :], f"{key}.{ARGS}")
            for name, value in call.keywords.items():
                is_function = call.wants_function(name)
                is_name = is_function and not call.wants_text(name)
                call.keywords[name] = self._nested(value, f"{key}.{name}", is_function, is_name)
        return call

    def _nested(self, value: Any, key: str, is_function: bool = False, is_name: bool = False) -> Any:
        """`is_function`: a function is wanted here. `is_name`: so text is a target's name."""
        if self._config.is_live(value):
            return value
        if is_name and isinstance(value, str):
            number = values.read_number(value)
            return self.build_callable({TARGET: value}, key) if number is None else number
        if is_spec(value):
            return self.build_callable(value, key) if is_function else self.build(value, key)
        return values.map_items(value, lambda k, item: self._nested(item, f"{key}.{k}", is_function, is_name))

    def _make(self, call: "_Call", key: str) -> Any:
        if missing := call.missing():
            raise self._config.error(key, f"{call.name} needs `{'`, `'.join(missing)}`")
        try:
            return call.target(*call.args, **call.keywords)
        except _BAD_ARGUMENT_ERRORS as error:
            frames = traceback.walk_tb(error.__traceback__)
            if call.package not in LIBRARIES or any(user_file(frame.f_globals) for frame, _ in frames):
                raise
            raise self._config.error(key, f"{call.name}: {error}") from None

    def _var(self, name: str) -> Any:
        key = f"vars.{name}"
        if key in self._vars_under_way:
            raise self._config.error(key, "refers to itself: " + " -> ".join([*self._vars_under_way, key]))
        if key not in self._provided:
            self._vars_under_way.append(key)
            self._provided[key] = self._nested(self._config.settings.vars[name], key)
            self._vars_under_way.pop()
        return self._provided[key]

    def _referenced(self, reference: str, key: str) -> Any:
        parts = reference.strip().split(".")
        if parts[0] == "vars" and len(parts) > 1 and parts[1] in self._config.settings.vars:
            self._var(parts[1])
        for length in range(len(parts), 0, -1):
            if (name := ".".join(parts[:length])) in self._provided:
                return self._part_of(self._provided[name], name, parts[length:], key)
        known = {*self._provided, *(f"vars.{name}" for name in self._config.settings.vars)}
        hint = did_you_mean(".".join(parts[:2]), known)
        if not hint or (parts[0] in _BUILD_ORDER and not any(is_under(name, parts[:1]) for name in known)):
            hint = f"; the order is {', '.join(_BUILD_ORDER)}"
        raise self._config.error(key, f"`{reference}` is nothing that has been built by now{hint}")

    def _part_of(self, found: Any, name: str, parts: list[str], key: str) -> Any:
        for part in parts:
            if isinstance(found, Mapping) and part in found:
                found = found[part]
            elif part.isdecimal() and isinstance(found, Sequence) and int(part) < len(found):
                found = found[int(part)]
            elif hasattr(found, part):
                found = getattr(found, part)
            else:
                known = found if isinstance(found, Mapping) else dir(found)
                raise self._config.error(key, f"{name} has no `{part}`{did_you_mean(part, known)}")
            name += f".{part}"
        return found


class _Call:
    """A target and its arguments, held against its signature. One without a signature takes anything."""

    def __init__(self, target: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> None:
        self.target, self.args, self.keywords = target, args, keywords
        self.name: str = getattr(target, "__name__", type(target).__name__)
        module = str(getattr(target, "__module__", ""))
        self.package = "" if module.startswith(ALIAS_PREFIX) else module.partition(".")[0]
        try:
            parameters = inspect.signature(target).parameters.values()
        except (TypeError, ValueError):
            parameters = inspect.signature(lambda *_, **__: None).parameters.values()
        self._kinds = {p.kind for p in parameters}
        # Hugging Face's configs show only their fields, and hand other keywords on to this.
        if inspect.isfunction(later := getattr(target, "__post_init__", None)):
            self._kinds |= {Parameter.VAR_KEYWORD} if inspect.getfullargspec(later).varkw else set()
        plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._named = {p.name: p for p in plain if p.kind is not p.POSITIONAL_ONLY}
        self._placed = [p.name for p in plain if p.kind is not p.KEYWORD_ONLY][: len(args)]  # given in `args`
        self.first = plain[0].name if plain else None
        self._required = [p.name for p in plain if p.default is p.empty]

    def deferred(self) -> Any:
        return partial(self.target, *self.args, **self.keywords)

    def takes(self, name: str) -> bool:
        return name not in self._placed and (name in self._named or Parameter.VAR_KEYWORD in self._kinds)

    def missing(self) -> list[str]:
        return [name for name in self._required if name not in (*self._placed, *self.keywords)]

    def check(self) -> None:
        if len(self.args) > len(self._placed) and Parameter.VAR_POSITIONAL not in self._kinds:
            raise BadEntry(ARGS, f"{self.name} takes {len(self._placed)} positional, not {len(self.args)}")
        for name in self.keywords:
            if name in self._placed:
                raise BadEntry(name, f"{self.name} already gets this by position; leave it out")
            if not self.takes(name):
                free = list(filter(self.takes, self._named))
                hint = did_you_mean(name, free) or f"; it takes {', '.join(free) or 'none by name'}"
                raise BadEntry(name, f"{self.name} takes no argument `{name}`{hint}")

    def wants_function(self, name: str) -> bool:
        """Whether a part of ours takes a function here, such as a loss that it wraps."""
        return self.package == OWN_PACKAGE and "Callable" in self._type_names(name)

    def wants_text(self, name: str) -> bool:
        parameter = self._named.get(name)
        return parameter is not None and bool(re.search(r"(^|\| )str( \||$)", str(parameter.annotation)))

    def read(self, untouched: int, is_live: Callable[[Any], bool]) -> None:
        """Gives the arguments the types of their parameters, except for the first `untouched` ones."""

        def read(name: str, value: Any) -> Any:
            types = self._type_names(name) - _WRAPPERS
            if isinstance(value, list) and types & _SEQUENCES and not is_live(value):
                return [self._read_scalar(name, item, types - _SEQUENCES) for item in value]
            return self._read_scalar(name, value, types - _SEQUENCES)

        for index in range(untouched, len(self._placed)):
            self.args[index] = read(self._placed[index], self.args[index])
        self.keywords = {name: read(name, value) for name, value in self.keywords.items()}

    def _read_scalar(self, name: str, value: Any, types: set[str]) -> Any:
        """Text such as "0.1" is a number, and `off` a flag, where nothing else fits."""
        if not types or not types <= {"bool", "int", "float"}:
            return value
        is_annotated = self._named[name].annotation is not Parameter.empty
        try:
            if isinstance(value, str):
                is_flag = "bool" in types and (len(types) == 1 or values.read_number(value) is None)
                value = values.flag(value) if is_flag else _number(value)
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
        examples = [default, *default] if type(default) in (list, tuple) else [default]
        return {type(value).__name__ for value in examples}


def _number(text: str) -> int | float:
    return float(text) if text.lower().lstrip("+-") == "inf" else values.number(text)
