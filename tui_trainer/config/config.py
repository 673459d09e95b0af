"""A merged and checked config, and the functions that load one."""

import copy
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from tui_trainer.config.errors import ConfigError, Location
from tui_trainer.config.reading.interpolation import Resolver, without_digests
from tui_trainer.config.reading.merge import apply_override, assign, key_parts, merge
from tui_trainer.config.reading.paths import SourceNames, absolute, anchor, file_name
from tui_trainer.config.reading.reader import Reader, dump
from tui_trainer.config.reading.tree import Live, Node, escape, from_python, locate, long_form
from tui_trainer.config.schema import DEFAULTS
from tui_trainer.config.sections import EvalSet, Section
from tui_trainer.config.validation import validate
from tui_trainer.config.values import REF, KeyPath, as_list, dotted, is_spec, items_of, read_number, walk
from tui_trainer.redaction import Redactor

NOT_IDENTIFYING = (
    *("device", "data.workers", "tags", "log", "checkpoint", "quit_after_minutes"),
    *("memory", "distributed.shard", "stall", "notify"),
)
# Shorter values are no secrets, and replacing them would garble every message.
_SHORTEST_SECRET = 4
_SHORTEST_SECRET_NUMBER = 6
_ONLY_A_VARIABLE = re.compile(r"\$\{\s*(oc\.)?env:\s*\w+\s*\}")


class Config:
    """Immutable. `settings` holds the values, and the rest remembers how they were written."""

    def __init__(self, root: Node) -> None:
        _refuse_written_urls(root)
        root = _as_meant(root)
        self._root = root = anchor(_with_identity(root), Resolver(root, DEFAULTS))
        resolver = Resolver(root, DEFAULTS)
        values = resolver.value(root, ())
        self.redact = _redactor(resolver.variables)  # no method, so that a log does not keep a live model
        self._lives = {id(value.object) for _, value in walk(values) if isinstance(value, Live)}
        try:
            self.settings = validate(values, root)
        except ConfigError as error:
            raise ConfigError(self.redact(str(error))) from None
        masked = Resolver(root, DEFAULTS, masked=True).value(root, ())
        self._flat = _without_spent_vars(self._as_data(self.settings, masked), resolver.referenced)
        if self.settings.turns:  # in another order they are another run
            self._flat["turns"] = list(self.settings.turns)
        pairs = zip(walk(values), walk(masked), strict=True)
        self.source_names = SourceNames((value, mask) for (_, value), (_, mask) in pairs if _is_masked(mask))
        self.has_live_objects = bool(self._lives)
        self.folder_name = file_name(self.settings.name)

    def is_live(self, value: object) -> bool:
        return id(value) in self._lives

    @property
    def flat(self) -> dict[str, Any]:
        """Every setting by dotted key, as JSON data. An environment variable is its name and a digest."""
        return dict(self._flat)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for configs that mean the same run. Defaults are left out, so a new setting changes none."""
        defaults = list(leaves(DEFAULTS))
        identifying = {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in self._flat.items()
            if not is_under(key, NOT_IDENTIFYING) and (key, value) not in defaults
        }
        return hashlib.sha256(json.dumps(identifying, sort_keys=True).encode()).hexdigest()[:32]

    def error(self, key: str, message: str) -> ConfigError:
        return locate(self._root, key.split(".")).error(key, self.redact(message))

    def to_yaml(self) -> str:
        """One file that gives this config from any folder. `${a.b}` and `${env:NAME}` stay as they are."""
        identity = {"name": escape(self.settings.name), "seed": self.settings.seed}
        return dump(identity | self._root.plain() | identity)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy with these values by dotted key. Text is taken literally."""
        root, where = self._root, Location("", Path.cwd())
        for key, value in values.items():
            parts = key_parts(key, where)
            root = assign(root, parts, from_python(value, where, tuple(parts), literal=True))
        return Config(root)

    def with_overrides(self, overrides: Sequence[str]) -> "Config":
        return _combined(self._root, [], overrides, Reader())

    def _as_data(self, setting: Any, written: Any) -> Any:
        """As JSON data, with the masks that it has as `written`, which may be in a short form."""
        if _is_masked(written):
            return written
        if self.is_live(setting):
            return f"<live {Live.of(setting).label}>"
        if not isinstance(setting, Section | dict | list):
            return str(setting) if isinstance(setting, float) and not math.isfinite(setting) else setting
        if isinstance(setting, list):
            items = dict(enumerate(as_list(written)))
            return [self._as_data(item, items.get(index)) for index, item in enumerate(setting)]
        if isinstance(setting, EvalSet) and is_spec(written):
            written = {"dataset": written}
        entries = {str(key): item for key, item in items_of(written)}
        data = {str(key): self._as_data(item, entries.get(str(key))) for key, item in dict(setting).items()}
        return _short_set(**data) if isinstance(setting, EvalSet) else data


def load_config(sources: Sequence[Path | Mapping[str, Any]], overrides: Sequence[str] = ()) -> Config:
    """Later sources win over earlier ones, and overrides over all of them."""
    return config_loader(sources)(overrides)


def config_loader(sources: Sequence[Path | Mapping[str, Any]]) -> Callable[[Sequence[str]], Config]:
    """Reads the sources now. The function that it returns lays overrides over them."""
    reader = Reader()
    layers: list[Node] = []
    files: list[Path] = []
    for source in sources:
        if isinstance(source, Mapping):
            layers += reader.layers(from_python(source, Location("config", Path.cwd())))
        else:
            files.append(absolute(source, Path.cwd()) if str(source).startswith("~") else Path(source))
            layers += reader.layers(reader.read(files[-1], Location("", Path.cwd())))

    def load(overrides: Sequence[str]) -> Config:
        if files and not overrides and not any(layer.value for layer in layers):
            raise ConfigError(f"{files[0]} is empty; a config needs at least data.train and model")
        return _combined(_base(files[0] if files else None), layers, overrides, copy.copy(reader))

    return load


def load_config_text(text: str, path: Path) -> Config:
    """A config that was stored as text, read as if it were the file at `path`."""
    reader, where = Reader(), Location(str(path), absolute(path, Path.cwd()).parent, 1)
    return _combined(_base(path), reader.layers(reader.parse(text.removeprefix("\ufeff"), where)), (), reader)


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[str, Any]]:
    """A list is one value unless it holds mappings."""
    is_open_list = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if not (isinstance(value, dict) or is_open_list):
        yield dotted(path), value
        return
    for key, item in items_of(value):
        yield from leaves(item, (*path, key))


def _is_masked(value: object) -> bool:
    return isinstance(value, str) and without_digests(value) != value


def _short_set(dataset: Any, **options: Any) -> Any:
    """Under the keys that its short form has: data.val.split, not data.val.dataset.split."""
    options = {key: value for key, value in options.items() if value is not None}
    if not isinstance(dataset, dict):
        return {"dataset": dataset} | options if options else dataset
    return {f"dataset.{key}" if key in options else key: value for key, value in dataset.items()} | options


def _without_spent_vars(data: dict[str, Any], referenced: set[KeyPath]) -> dict[str, Any]:
    """Flat, and without plain values that act only through `${...}`: they show in the keys that use them."""
    flat = dict(leaves(data))
    refs = [str(value) for key, value in flat.items() if key.endswith(f".{REF}")]
    used = [path[:2] for path in referenced if len(path) > 1 and path[0] == "vars"]
    plain = [dotted(path) for path in used if not is_spec(data["vars"][str(path[1])])]
    spent = [key for key in plain if not any(ref == "vars" or is_under(ref, [key]) for ref in refs)]
    return {key: value for key, value in flat.items() if not is_under(key, spent)}


def _redactor(variables: Mapping[str, str]) -> Redactor:
    """Replaces each of these variables' values in a text by its `${env:NAME}`."""
    markers = {
        spelling: f"${{env:{name}}}"
        for name, value in variables.items()
        if len(value) >= (_SHORTEST_SECRET if read_number(value) is None else _SHORTEST_SECRET_NUMBER)
        for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    }
    return Redactor(markers)


def _refuse_written_urls(root: Node) -> None:
    """Before anything else can quote one. A default, or a way through `vars`, would be saved too."""
    written = root.plain().get("notify")
    urls = as_list(written.get("urls") if isinstance(written, dict) else written)
    if not all(isinstance(url, str) and _ONLY_A_VARIABLE.fullmatch(url) for url in urls):
        raise locate(root, ["notify", "urls"]).error(
            "notify.urls", "a URL is a secret: put it into an environment variable, and write ${env:NAME}"
        )


def _base(first_file: Path | None) -> Node:
    name = first_file.stem if first_file and first_file.stem.strip(". ") else DEFAULTS["name"]
    defaults = {"name": name, "optimizer": DEFAULTS["optimizer"]}
    return from_python(defaults, Location("config", Path.cwd()), literal=True)


def _combined(base: Node, layers: list[Node], overrides: Sequence[str], reader: Reader) -> Config:
    root = reduce(merge, layers, base)
    for override in overrides:
        root = apply_override(root, override, reader)
    entries = dict(root.value)
    for key in ("name", "optimizer"):  # for these, null and nothing both mean the default
        if key not in entries or entries[key].value is None:
            entries[key] = (base if key == "name" else _base(None)).value[key]
    return Config(root.holding(entries))


def _as_meant(node: Node, path: KeyPath = ()) -> Node:
    """A name or a tag such as 007 stays as it was typed. A live class is the target of its component."""
    if node.spelling and isinstance(node.value, int | float) and path[0] in ("name", "tags"):
        return node.holding(node.spelling)
    if isinstance(node.value, Live):
        return long_form(node, path)
    return node if node.is_spec else node.map(lambda key, child: _as_meant(child, (*path, key)))


def _with_identity(root: Node) -> Node:
    """The name and the seed as values: they are written down, also when the environment gave them."""
    entries = dict(root.value)
    resolver = Resolver(root, DEFAULTS)
    for key in entries.keys() & {"name", "seed"}:
        if isinstance(value := resolver.value(entries[key], (key,)), str | int | float | None):
            entries[key] = entries[key].holding(escape(value) if isinstance(value, str) else value)
    return root.holding(entries)
