"""A config as it was written: values that remember where they came from."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any, Self

from tui_trainer.config.errors import ConfigError, Location
from tui_trainer.config.values import (
    TARGET,
    VALUE,
    KeyPath,
    dotted,
    is_spec,
    items_of,
    map_items,
    read_number,
)

MARKER = re.compile(r"\\\$\{|\$\{([^{}]*)\}|\$\{")  # an escaped `${`, a whole `${...}`, or an open one
MAX_DEPTH = 64
MAX_VALUES = 100_000
_LONGEST_PLAIN_LIST = 1_000  # from Python, a longer one is data and is passed on untouched

_COMPONENT_KEY = re.compile(
    r"model|loss|step|optimizer|scheduler|(metrics|callbacks|log/sinks)/[^/]*|groups/[^/]*/optimizer"
    r"|turns/[^/]*/(step|optimizer|scheduler)"
    r"|data/(train|collate|train_collate|sampler|batch_sampler)"
    r"|data/(val|test)(/[^/]*(/dataset|/collate|/sampler)?)?"
)
_SHORTHANDS: dict[KeyPath, str] = {("monitor",): "name", ("folds",): "k"}


@dataclass(frozen=True, slots=True)
class Live:
    """An object handed over from Python. A saved config has its label alone."""

    label: str
    object: Any = None

    @classmethod
    def of(cls, value: Any) -> Self:
        named = value if isinstance(getattr(value, "__qualname__", None), str) else type(value)
        return cls(f"{getattr(named, '__module__', None)}.{named.__qualname__}", value)


@dataclass(frozen=True, slots=True)
class Node:
    value: Any  # a scalar, a Live, or a list or dict of nodes
    where: Location
    spelling: str | None = None  # of an unquoted scalar

    def holding(self, value: Any) -> "Node":
        return Node(value, self.where)

    @property
    def is_spec(self) -> bool:
        return is_spec(self.value)

    def error(self, path: KeyPath, message: str) -> ConfigError:
        return self.where.error(dotted(path), message)

    def map(self, change: Callable[[Any, "Node"], "Node"]) -> "Node":
        """With `change(key, child)` in place of each child."""
        return self.holding(map_items(self.value, change)) if isinstance(self.value, dict | list) else self

    def with_children(self, children: dict[Any, "Node"]) -> "Node":
        return self.holding(list(children.values()) if isinstance(self.value, list) else children)

    def plain(self) -> Any:
        return map_items(self.value, lambda _, child: child.plain())


def match_key(container: Any, parts: Sequence[str]) -> tuple[Any, Sequence[str]] | None:
    """The key that a dotted path starts with, and the rest. Keys may be numbers or hold dots themselves."""
    keys = {str(key): key for key, _ in items_of(container)}
    for length in range(1, len(parts) + 1):
        if (name := ".".join(parts[:length])) in keys:
            return keys[name], parts[length:]
    return None


def locate(node: Node, parts: Sequence[str]) -> Location:
    """Where a key was written, or else the nearest thing around it."""
    if found := match_key(node.value, parts):
        return locate(node.value[found[0]], found[1])
    if parts and parts[0] == "dataset":  # a set's short form leaves this level out
        return locate(node, parts[1:])
    target: Node = node.value.get(TARGET, node.value.get(VALUE, node)) if node.is_spec else node
    return target.where if target.where.line is not None else node.where


def is_component_key(path: KeyPath) -> bool:
    """Whether a component belongs there, given that no key above it holds one."""
    return bool(_COMPONENT_KEY.fullmatch("/".join(str(key).replace("/", "-") for key in path)))


def long_form(node: Node, path: KeyPath) -> Node:
    """The mapping that a bare value stands for at this key, so that others can be merged into it."""
    if path in _SHORTHANDS and isinstance(node.value, str | int | float):
        return node.holding({_SHORTHANDS[path]: node})
    is_name = isinstance(node.value, str) and node.value.strip() and read_number(node.value) is None
    live = node.value.object if isinstance(node.value, Live) else None
    is_maker = isinstance(live, type) or (path == ("model",) and isinstance(live, FunctionType | partial))
    return node.holding({TARGET: node}) if (is_name or is_maker) and is_component_key(path) else node


def escape(text: str) -> str:
    return text.replace("${", "\\${")


def expand_here(text: str, folder: Path) -> str:
    return MARKER.sub(lambda found: escape(str(folder)) if found[1] == "here" else found[0], text)


def from_python(value: Any, where: Location, path: KeyPath = (), *, literal: bool = False) -> Node:
    """Plain data as nodes, and anything else as a live object. `literal` text has no `${...}`."""

    def convert(value: Any, path: KeyPath, in_component: bool) -> Node:
        if len(path) > MAX_DEPTH:
            raise where.error(dotted(path[:3]), f"is nested more than {MAX_DEPTH} deep, or contains itself")
        holds_component = not in_component and is_component_key(path)
        may_be_data = (in_component or holds_component) and type(value) is not dict
        is_mapping = isinstance(value, Mapping) and (not may_be_data or TARGET in value)
        if is_mapping and all(isinstance(key, str | int | float | None) for key in value):
            inside = in_component or TARGET in value or path == ("vars",)
            return Node({key: convert(item, (*path, key), inside) for key, item in value.items()}, where)
        if type(value) in (list, tuple) and not holds_component and len(value) <= _LONGEST_PLAIN_LIST:
            return Node([convert(item, (*path, i), in_component) for i, item in enumerate(value)], where)
        return Node(_leaf(value, literal, where.folder), where)

    return convert(value, path, False)


def _leaf(value: Any, literal: bool, folder: Path) -> Any:
    if isinstance(value, bool | None):
        return value
    if isinstance(value, PurePath):
        return escape(str(value))
    if isinstance(value, str):
        return escape(value) if literal else expand_here(str.__str__(value), folder)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return Live.of(value)
