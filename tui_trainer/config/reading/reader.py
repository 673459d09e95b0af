"""Turns files and text into nodes, following `extends` and `!include` within fixed limits."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from tui_trainer.config.errors import ConfigError, Location, did_you_mean
from tui_trainer.config.reading.interpolation import Resolver
from tui_trainer.config.reading.paths import absolute
from tui_trainer.config.reading.syntax import LIVE_TAG, LOOKALIKES, STANDARD_TAG, UNQUOTED, Composer, explain
from tui_trainer.config.reading.tree import MAX_DEPTH, MAX_VALUES, KeyPath, Live, Node, dotted, expand_here
from tui_trainer.config.scalars import describe, read_flag, read_number, read_scalar

MAX_BYTES = 1_000_000
MAX_FILES = 100

_CONTAINER_TAGS = {STANDARD_TAG + name for name in ("map", "seq", "python/tuple")}
_TYPED_READERS = {
    STANDARD_TAG + "int": read_number,
    STANDARD_TAG + "float": read_number,
    STANDARD_TAG + "bool": read_flag,
}


class Reader:
    """Reads the sources of one config. Its limits count over all of them."""

    def __init__(self) -> None:
        self._open: list[Path] = []
        self._files = 0
        self._values = 0

    def file_layers(self, path: Path, named_at: Location | None = None) -> list[Node]:
        """The file's content, after that of the files which it extends."""
        with self._reading(path, named_at, "extends") as (text, where):
            return self.layers(self.parse(text, where))

    def layers(self, root: Node) -> list[Node]:
        if root.value is None:
            return [root.holding({})]
        if not isinstance(root.value, dict):
            found = "text" if isinstance(root.value, str) else describe(root.value)
            raise root.where.error("", f"a config is a mapping of `key: value` lines, but this is {found}")
        own = dict(root.value)
        extends = own.pop("extends", root.holding(None))
        bases = extends.value if isinstance(extends.value, list) else [extends]
        layers = []
        for base in bases:
            if base.value is not None:
                layers += self.file_layers(_named_file(base, "extends"), base.where)
        return [*layers, root.holding(own)]

    def parse(self, text: str, where: Location, path: KeyPath = ()) -> Node:
        """Nodes get line numbers if `where` has one."""
        text = re.sub(r"\r+\n?", lambda ends: "\n" if "\n" in ends[0] else "\n" * len(ends[0]), text)
        try:
            documents = [doc for doc in yaml.compose_all(text, Composer) if doc.value or doc.tag != UNQUOTED]
        except yaml.YAMLError as error:
            line, problem = explain(error, text)
            raise where.at(line).error(dotted(path), f"not valid YAML: {problem}") from None
        if len(documents) > 1:
            raise where.at(documents[1].start_mark.line).error("", "a second YAML document starts here")
        if not documents:
            return Node(None, where, "")
        return self._convert(documents[0], where.at(documents[0].start_mark.line), path)

    @contextmanager
    def _reading(self, path: Path, named_at: Location | None, key: str) -> Iterator[tuple[str, Location]]:
        where = Location(str(path), absolute(path, Path.cwd()).parent, 1)

        def refuse(message: str) -> ConfigError:
            return named_at.error(key, message) if named_at else ConfigError(message)

        real = Path(os.path.realpath(path))
        if real in self._open:
            cycle = [*self._open[self._open.index(real) :], real]
            raise refuse("these files form a cycle: " + " -> ".join(file.name for file in cycle))
        self._files += 1
        if self._files > MAX_FILES:
            raise refuse(f"a config may read at most {MAX_FILES} files")
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            similar = did_you_mean(path.name, (other.name for other in path.parent.glob("*.y*ml")))
            hint = similar if isinstance(error, FileNotFoundError) else ""
            raise refuse(f"cannot read {path}: {error.strerror}{hint}") from None
        if len(content) > MAX_BYTES:
            raise refuse(f"{path} is larger than a config's limit of {MAX_BYTES:,} bytes")
        self._open.append(real)
        yield _decode(content, where), where
        self._open.pop()

    def _convert(self, node: yaml.Node, where: Location, path: KeyPath) -> Node:
        self._values += 1
        if self._values > MAX_VALUES:
            raise where.error("", f"more than {MAX_VALUES:,} values, with aliases and includes expanded")
        if len(path) + len(self._open) > MAX_DEPTH:
            raise where.error(dotted(path[:3]), f"is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, where, path)
        if node.tag not in _CONTAINER_TAGS:
            raise _unknown_tag(node, where, path)
        if isinstance(node, yaml.MappingNode):
            return Node(self._entries(node, where, path), where)
        items = enumerate(node.value)
        return Node([self._convert(v, where.at(v.start_mark.line), (*path, i)) for i, v in items], where)

    def _entries(self, node: yaml.MappingNode, where: Location, path: KeyPath) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        merged: dict[Any, Node] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            here = where.at(key_node.start_mark.line)
            key = _key(key_node, here, path)
            if key in lines:
                raise here.error(dotted((*path, key)), f"duplicate key, first given on line {lines[key]}")
            lines[key] = key_node.start_mark.line + 1
            value = self._convert(value_node, here, (*path, key))
            if key != "<<" or key_node.tag != UNQUOTED:
                own[key] = value
                continue
            for base in value.value if isinstance(value.value, list) else [value]:
                if not isinstance(base.value, dict):
                    raise here.error(dotted(path), "`<<` merges mappings only")
                merged = base.value | merged
        return merged | own

    def _scalar(self, node: yaml.ScalarNode, where: Location, path: KeyPath) -> Node:
        text: str = node.value
        if node.tag == UNQUOTED:
            _refuse_lookalikes(text, where, path)
            value = read_scalar(text)
            return Node(expand_here(text, where.folder) if value is text else value, where, text)
        if node.tag == STANDARD_TAG + "str":
            return Node(expand_here(text, where.folder), where)
        if node.tag == STANDARD_TAG + "null":
            return Node(None, where)
        if node.tag == LIVE_TAG:
            return Node(Live(text), where)
        if node.tag == "!include":
            file = _named_file(Node(text, where), dotted(path))
            with self._reading(file, where, dotted(path)) as (included, its_start):
                return self.parse(included, its_start, path)
        if node.tag not in _TYPED_READERS:
            raise _unknown_tag(node, where, path)
        if (typed := _TYPED_READERS[node.tag](text)) is None:
            raise where.error(dotted(path), f"{text!r} is no {node.tag.removeprefix(STANDARD_TAG)}")
        return Node(float(typed) if node.tag.endswith("float") else typed, where)


def _key(node: yaml.Node, where: Location, path: KeyPath) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise where.error(dotted(path), "a key must be a name or a number")
    if node.tag != UNQUOTED:
        return node.value
    _refuse_lookalikes(node.value, where, path)
    value = read_scalar(node.value)
    return node.value if value is None else value


def _refuse_lookalikes(text: str, where: Location, path: KeyPath) -> None:
    if found := LOOKALIKES.search(text):
        raise where.error(
            dotted(path),
            f"{text!r} has the typographic character U+{ord(found[0]):04X}; "
            "type a plain space, quote or minus, or put the text in plain quotes if it is meant",
        )


def _unknown_tag(node: yaml.Node, where: Location, path: KeyPath) -> ConfigError:
    tag = node.tag.replace(STANDARD_TAG, "!!")
    return where.error(dotted(path), f"cannot use the tag {tag} here; `!include FILE` reads another file")


def _named_file(node: Node, key: str) -> Path:
    name = node.value
    if isinstance(name, str):  # the other keys are not merged yet, but the environment is there
        name = Resolver(node.holding({})).value(node, (key,))
    if not isinstance(name, str) or not name or "\0" in name:
        raise node.where.error(key, f"must be a file's path, not {describe(name)}")
    return absolute(name, node.where.folder)


def _decode(content: bytes, where: Location) -> str:
    try:
        return content.decode(json.detect_encoding(content))  # YAML shares JSON's rule
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start)
        raise where.at(line).error("", "this is not UTF-8 or UTF-16 text; save it as UTF-8") from None
