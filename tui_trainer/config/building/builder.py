"""Builds the objects that a config describes, holding their arguments against their targets' signatures."""

import inspect
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

from tui_trainer.config import values
from tui_trainer.config.building.modules import ALIAS_PREFIX
from tui_trainer.config.building.targets import LIBRARIES, NotFound, Targets, user_file
from tui_trainer.config.config import Config
from tui_trainer.config.errors import did_you_mean
from tui_trainer.config.reading.paths import OWN_PACKAGE
from tui_trainer.config.schema import EvalSet, Section
from tui_trainer.config.values import ARGS, PARTIAL, RECURSIVE, REF, TARGET, BadEntry, is_spec, read_flag

Injector = Callable[[Any, dict[str, Any]], Mapping[str, Any]]

_GETS_FIRST_ARGUMENT = re.compile(r"optimizer|groups\..+\.optimizer")
_BUILD_ORDER = "vars, data, model, optimizer, scheduler"
_BAD_ARGUMENT_ERRORS = (ValueError, TypeError, AssertionError, FileNotFoundError)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_WRAPPERS = frozenset({"Optional", "Union", "None", "NoneType", "class", "Tensor"})
_SEQUENCES = frozenset({"list", "tuple", "List", "Tuple", "Sequence", "Iterable"})


class Builder:
    """`key` is always the spec's dotted key, by which errors find their file and line."""

    def __init__(
        self,
        config: Config,
        short_names: Mapping[str, str],
        namespaces: Sequence[str],
        source_copies: Path | None = None,
    ) -> None:
        self._config = config
        self._targets = Targets(short_names, namespaces, config.source_names, source_copies)
        self._provided: dict[str, Any] = {}
        self._vars_under_way: list[str] = []
        self._injectors: list[Injector] = []

    def check_targets(self) -> None:
        """Imports every target and checks the names of its arguments. Nothing is built."""
        for name, value in self._config.settings:
            self._check(value, name)

    def resolve(self, spec: Any, key: str) -> Any:
        """The class or function that the spec names, not called. A live object is returned as it is."""
        if not self._is_spec(spec):
            return spec
        if REF in spec:
            return self._referenced(spec[REF], key)
        target = spec[TARGET]
        try:
            found = self._targets.find(target.strip()) if isinstance(target, str) else target
        except NotFound as error:
            raise self._config.error(key, str(error)) from None
        if not callable(found):
            kind = values.describe(found)
            raise self._config.error(key, f"its target is {kind}, not a class or a function")
        return found

    def build(self, spec: Any, key: str, /, *args: Any, **defaults: Any) -> Any:
        """Calls the target with `args` first. `defaults` fill keywords that it takes and the spec lacks."""
        if not self._is_spec(spec) or REF in spec:
            found = self.resolve(spec, key)
            is_deferred = args and (isinstance(found, partial) or inspect.isfunction(found))
            return self._call(found, key, list(args), {}) if is_deferred else found
        target = self.resolve(spec, key)
        positional, keywords = self._arguments(spec, key, target, args)
        takes = _Signature(target).takes
        keywords = {k: v for k, v in defaults.items() if takes(k, len(positional))} | keywords
        for injector in self._injectors:
            keywords = dict(injector(target, dict(keywords))) | keywords
        if read_flag(spec.get(PARTIAL)):
            return partial(target, *positional, **keywords)
        return self._call(target, key, positional, keywords)

    def build_callable(self, spec: Any, key: str) -> Any:
        """A class is instantiated. A function is not called, but bound with the spec's other keys."""
        target = self.resolve(spec, key)
        if not self._is_spec(spec) or REF in spec:
            return target
        if isinstance(target, type):
            return self.build({name: value for name, value in spec.items() if name != PARTIAL}, key)
        positional, keywords = self._arguments(spec, key, target, ())
        return partial(target, *positional, **keywords) if positional or keywords else target

    def provide(self, name: str, built: Any) -> None:
        """Makes an object known to `_ref_`."""
        self._provided[name] = built

    def build_vars(self) -> dict[str, Any]:
        """Each is built once, however often this is called."""
        return {name: self._var(name) for name in self._config.settings.vars}

    @contextmanager
    def injecting(self, injector: Injector) -> Iterator[None]:
        """Meanwhile `injector(target, keywords)` gives further keywords for every component that is built."""
        self._injectors.append(injector)
        try:
            yield
        finally:
            self._injectors.pop()

    def user_files(self) -> list[Path]:
        """The user's own Python files that the targets have imported so far, or their copies if those ran."""
        return self._targets.user_files()

    def _is_spec(self, value: Any) -> bool:
        return is_spec(value) and not self._config.is_live(value)

    def _check(self, value: Any, key: str) -> None:
        if self._config.is_live(value) or (is_spec(value) and REF in value):
            return
        if is_spec(value):
            supplied = 1 if _GETS_FIRST_ARGUMENT.fullmatch(key) else 0
            self._written(value, key, _Signature(self.resolve(value, key)), supplied)
            if not read_flag(value.get(RECURSIVE, True)):
                return
        for name, item in value if isinstance(value, Section) else values.items_of(value):
            self._check(item, key if isinstance(value, EvalSet) and name == "dataset" else f"{key}.{name}")

    def _written(
        self, spec: dict[str, Any], key: str, signature: "_Signature", supplied: int
    ) -> tuple[list[Any], dict[str, Any]]:
        """The spec's arguments, checked and read. `supplied` positional ones come before them."""
        own, is_live = spec.get(ARGS, []), self._config.is_live
        keywords = {name: value for name, value in spec.items() if name not in values.SPECIAL_KEYS}
        try:
            signature.check(supplied + len(own), keywords)
            own = own if is_live(own) else signature.read_positional(supplied, own)
            return own, {k: v if is_live(v) else signature.read(k, v) for k, v in keywords.items()}
        except BadEntry as error:
            raise self._config.error(f"{key}.{error.key}", str(error)) from None

    def _arguments(
        self, spec: dict[str, Any], key: str, target: Any, first: Sequence[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        signature = _Signature(target)
        own, keywords = self._written(spec, key, signature, len(first))
        if read_flag(spec.get(RECURSIVE, True)):
            own = self._nested(own, f"{key}.{ARGS}")
            for name, value in keywords.items():
                is_function = signature.wants_function(name)
                is_name = is_function and not signature.wants_text(name)
                keywords[name] = self._nested(value, f"{key}.{name}", is_function, is_name)
        return [*first, *own], keywords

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

    def _call(self, target: Any, key: str, positional: list[Any], keywords: dict[str, Any]) -> Any:
        signature = _Signature(target)
        if missing := signature.missing(len(positional), keywords):
            raise self._config.error(key, f"{signature.name} needs `{'`, `'.join(missing)}`")
        try:
            return target(*positional, **keywords)
        except _BAD_ARGUMENT_ERRORS as error:
            frames = traceback.walk_tb(error.__traceback__)
            if signature.package not in LIBRARIES or any(user_file(frame.f_globals) for frame, _ in frames):
                raise
            raise self._config.error(key, f"{signature.name}: {error}") from None

    def _var(self, name: str) -> Any:
        key = f"vars.{name}"
        if key in self._vars_under_way:
            raise self._config.error(key, "refers to itself: " + " -> ".join([*self._vars_under_way, key]))
        if key not in self._provided:
            self._vars_under_way.append(key)
            try:
                self._provided[key] = self._nested(self._config.settings.vars[name], key)
            finally:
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
        hint = did_you_mean(".".join(parts[:2]), known) or f"; the order is {_BUILD_ORDER}"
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


class _Signature:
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

    def check(self, positional: int, names: Collection[str]) -> None:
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

    def read_positional(self, start: int, items: list[Any]) -> list[Any]:
        names = dict(enumerate(self._positional[start:]))
        return [self.read(names.get(index, ""), value) for index, value in enumerate(items)]

    def _read_scalar(self, name: str, value: Any, types: set[str]) -> Any:
        if not types or not types <= {"bool", "int", "float"}:
            return value
        is_annotated = self._named[name].annotation is not Parameter.empty
        try:
            if isinstance(value, str):
                is_number = types != {"bool"} and (
                    "bool" not in types or values.read_number(value) is not None
                )
                value = _number(value) if is_number else values.flag(value)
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
