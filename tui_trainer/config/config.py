"""A merged and checked config, and the functions that load one."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tui_trainer.config.errors import ConfigError, Location
from tui_trainer.config.flat import flatten, leaves, masks
from tui_trainer.config.keys import DEFAULTS
from tui_trainer.config.reading import syntax
from tui_trainer.config.reading.interpolation import Resolver
from tui_trainer.config.reading.merge import apply_override, assign, key_parts, merge
from tui_trainer.config.reading.paths import absolute, anchor, file_name
from tui_trainer.config.reading.reader import Reader
from tui_trainer.config.reading.tree import KeyPath, Live, Node, escape, from_python, locate, long_form
from tui_trainer.config.scalars import is_scalar, read_number
from tui_trainer.config.source_names import SourceNames
from tui_trainer.config.validation import validate

_NOT_IDENTIFYING = ("device", "data.workers", "tags", "log", "checkpoint", "quit_after_minutes")
_FLAT_DEFAULTS = list(leaves(DEFAULTS))
# Shorter values are no secrets, and replacing them would garble every message.
_SHORTEST_SECRET = 4
_SHORTEST_SECRET_NUMBER = 6


class Config:
    """Immutable. `settings` holds the values, and the rest remembers how they were written."""

    def __init__(self, root: Node) -> None:
        root = _with_long_classes(_with_text_labels(root))
        root = anchor(_with_identity(root), Resolver(root, DEFAULTS).value)
        resolver = Resolver(root, DEFAULTS)
        self._root = root
        values = resolver.value(root, ())
        self.redact = _redactor(resolver.variables)  # no method, so that a log does not keep a live model
        self._lives = {id(node.value.object) for _, node in root.walk() if isinstance(node.value, Live)}
        try:
            self.settings = validate(values, root)
        except ConfigError as error:
            raise ConfigError(self.redact(str(error))) from None
        masked = Resolver(root, DEFAULTS, masked=True).value(root, ()) if resolver.variables else values
        self._flat = flatten(self.settings, values, masked, self._lives, resolver.referenced)
        self.source_names = SourceNames((value, mask) for _, value, mask in masks(values, masked))

    @property
    def has_live_objects(self) -> bool:
        return bool(self._lives)

    @property
    def folder_name(self) -> str:
        return file_name(self.settings.name)

    def is_live(self, value: object) -> bool:
        return id(value) in self._lives

    @property
    def flat(self) -> dict[str, Any]:
        """Every setting by dotted key, as JSON data. An environment variable is its name and a digest."""
        return dict(self._flat)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for configs that mean the same run. Defaults are left out, so a new setting changes none."""
        identifying = {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in self._flat.items()
            if not is_under(key, _NOT_IDENTIFYING) and (key, value) not in _FLAT_DEFAULTS
        }
        return hashlib.sha256(json.dumps(identifying, sort_keys=True).encode()).hexdigest()[:32]

    def error(self, key: str, message: str) -> ConfigError:
        return locate(self._root, key).error(key, self.redact(message))

    def to_yaml(self) -> str:
        """One file that gives this config from any folder. `${a.b}` and `${env:NAME}` stay as they are."""
        identity = {"name": escape(self.settings.name), "seed": self.settings.seed}
        return syntax.dump(identity | self._root.plain() | identity)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy with these values by dotted key. Text is taken literally."""
        root, where = self._root, Location("", Path.cwd())
        for key, value in values.items():
            parts = key_parts(key, where)
            root = assign(root, parts, from_python(value, where, tuple(parts), literal=True))
        return Config(root)

    def with_overrides(self, overrides: Sequence[str]) -> "Config":
        return _combined(self._root, [], overrides, Reader())


def load_config(sources: Sequence[Path | Mapping[str, Any]], overrides: Sequence[str] = ()) -> Config:
    """Later sources win over earlier ones, and overrides over all of them."""
    reader = Reader()
    layers: list[Node] = []
    files: list[Path] = []
    for source in sources:
        if isinstance(source, Mapping):
            layers += reader.layers(from_python(source, Location("config", Path.cwd())))
        else:
            files.append(absolute(source, Path.cwd()) if str(source).startswith("~") else Path(source))
            layers += reader.file_layers(files[-1])
    if files and not overrides and not any(layer.value for layer in layers):
        raise ConfigError(f"{files[0]} is empty; a config needs at least data.train and model")
    return _combined(_base(files[0] if files else None), layers, overrides, reader)


def load_config_text(text: str, path: Path) -> Config:
    """A config that was stored as text, read as if it were the file at `path`."""
    reader = Reader()
    root = reader.parse(
        text.removeprefix("\ufeff"), Location(str(path), absolute(path, Path.cwd()).parent, 1)
    )
    return _combined(_base(path), reader.layers(root), (), reader)


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _redactor(variables: Mapping[str, str]) -> Callable[[str], str]:
    """A function that replaces each of these variables' values in a text by its `${env:NAME}`."""
    markers = {
        spelling: f"${{env:{name}}}"
        for name, value in variables.items()
        if len(value) >= (_SHORTEST_SECRET if read_number(value) is None else _SHORTEST_SECRET_NUMBER)
        for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    }
    markers |= {marker: marker for marker in markers.values()}  # so redacting twice changes nothing
    pattern = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda found: markers[found[0]], text) if markers else text


def _base(first_file: Path | None) -> Node:
    name = first_file.stem if first_file and first_file.stem.strip(". ") else DEFAULTS["name"]
    defaults = {"name": name, "optimizer": DEFAULTS["optimizer"]}
    return from_python(defaults, Location("config", Path.cwd()), literal=True)


def _combined(base: Node, layers: list[Node], overrides: Sequence[str], reader: Reader) -> Config:
    root = base
    for layer in layers:
        root = merge(root, layer)
    for override in overrides:
        root = apply_override(root, override, reader)
    entries = dict(root.value)
    for key in ("name", "optimizer"):  # for these, null and nothing both mean the default
        if key not in entries or entries[key].value is None:
            entries[key] = (base if key == "name" else _base(None)).value[key]
    return Config(root.holding(entries))


def _with_text_labels(root: Node) -> Node:
    """A name or a tag such as 007 or 1e3 stays as it was typed."""

    def as_text(node: Node) -> Node:
        if node.spelling and isinstance(node.value, int | float):
            return node.holding(node.spelling)
        return node.map(lambda _, child: as_text(child))

    return root.map(lambda key, child: as_text(child) if key in ("name", "tags") else child)


def _with_long_classes(node: Node, path: KeyPath = ()) -> Node:
    """A live class where a component belongs is its target."""
    if isinstance(node.value, Live):
        return long_form(node, path)
    return node if node.is_spec else node.map(lambda key, child: _with_long_classes(child, (*path, key)))


def _with_identity(root: Node) -> Node:
    """The name and the seed as values: they are written down, also when the environment gave them."""
    entries = dict(root.value)
    resolver = Resolver(root, DEFAULTS)
    for key in entries.keys() & {"name", "seed"}:
        if is_scalar(value := resolver.value(entries[key], (key,))):
            entries[key] = entries[key].holding(escape(value) if isinstance(value, str) else value)
    return root.holding(entries)
