"""Reads our dialect of YAML into nodes, following `extends` and `!include` within limits, and writes it."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from tui_trainer.config.errors import Location, did_you_mean
from tui_trainer.config.reading.interpolation import MISSING, Resolver
from tui_trainer.config.reading.paths import absolute
from tui_trainer.config.reading.tree import MAX_DEPTH, MAX_VALUES, Live, Node, expand_here
from tui_trainer.config.values import KeyPath, describe, dotted, read_flag, read_number, read_scalar

MAX_BYTES = 1_000_000
MAX_FILES = 100

_UNQUOTED = "?"
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAB_PROBLEM = "this line is indented with a tab; use spaces"
_INTERPOLATION = re.compile(r"""\$\{[^{}\n'"\\]*\}""")
# Word processors and web pages put these where YAML needs their plain twins. It would take them as text.
_LOOKALIKES = re.compile("^[“”„‘’\u2212]|[\u00a0\u202f\u3000\u200b\ufeff]")


class Reader:
    """Reads the sources of one config. Its limits count over all of them."""

    def __init__(self) -> None:
        self._files = self._values = 0

    def layers(self, root: Node) -> list[Node]:
        """A source's own content, after that of the files which it extends."""
        if root.value is None:
            return [root.holding({})]
        if not isinstance(root.value, dict):
            found = "text" if isinstance(root.value, str) else describe(root.value)
            raise root.error((), f"a config is a mapping of `key: value` lines, but this is {found}")
        own = dict(root.value)
        extends = own.pop("extends", root.holding(None))
        layers = []
        for base in extends.value if isinstance(extends.value, list) else [extends]:
            if base.value is not None:
                layers += self.layers(self.read(_named_file(base, "extends"), base.where, "extends"))
        return [*layers, root.holding(own)]

    def read(self, file: Path, named_at: Location, key: str = "", path: KeyPath = ()) -> Node:
        """The file that `key` names, to be put at `path`."""
        real, within = Path(os.path.realpath(file)), named_at.within
        if real in within:
            cycle = " -> ".join(other.name for other in (*within[within.index(real) :], real))
            raise named_at.error(key, f"these files form a cycle: {cycle}")
        self._files += 1
        if self._files > MAX_FILES:
            raise named_at.error(key, f"a config may read at most {MAX_FILES} files")
        try:
            with file.open("rb") as stream:
                content = stream.read(MAX_BYTES + 1)
        except OSError as error:
            similar = did_you_mean(file.name, (other.name for other in file.parent.glob("*.y*ml")))
            hint = similar if isinstance(error, FileNotFoundError) else ""
            raise named_at.error(key, f"cannot read {file}: {error.strerror}{hint}") from None
        if len(content) > MAX_BYTES:
            raise named_at.error(key, f"{file} is larger than a config's limit of {MAX_BYTES:,} bytes")
        where = Location(str(file), absolute(file, Path.cwd()).parent, 1, (*within, real))
        try:
            text = content.decode(json.detect_encoding(content))  # YAML shares JSON's rule
        except UnicodeDecodeError as error:
            where = where.at(content.count(b"\n", 0, error.start))
            raise where.error("", "this is not UTF-8 or UTF-16 text; save it as UTF-8") from None
        return self.parse(text, where, path)

    def parse(self, text: str, where: Location, path: KeyPath = ()) -> Node:
        """Nodes get line numbers if `where` has one."""
        text = re.sub(r"\r+\n?", lambda ends: "\n" if "\n" in ends[0] else "\n" * len(ends[0]), text)
        try:
            roots = [one for one in yaml.compose_all(text, _Composer) if one.value or one.tag != _UNQUOTED]
        except yaml.YAMLError as error:
            line, problem = _explain(error, text)
            raise where.at(line).error(dotted(path), f"not valid YAML: {problem}") from None
        if len(roots) > 1:
            raise where.at(roots[1].start_mark.line).error("", "a second YAML document starts here")
        if not roots:
            return Node(None, where, "")
        return self._convert(roots[0], where.at(roots[0].start_mark.line), path)

    def _convert(self, node: yaml.Node, where: Location, path: KeyPath) -> Node:
        self._values += 1
        if self._values > MAX_VALUES:
            raise where.error("", f"more than {MAX_VALUES:,} values, with aliases and includes expanded")
        if len(path) + len(where.within) > MAX_DEPTH:
            raise where.error(dotted(path[:3]), f"is nested more than {MAX_DEPTH} deep, or contains itself")
        match node, node.tag.replace(_STANDARD_TAG, "!!"):
            case yaml.MappingNode(), "!!map" | "!!seq" | "!!python/tuple":
                return Node(self._entries(node, where, path), where)
            case yaml.SequenceNode(), "!!map" | "!!seq" | "!!python/tuple":
                places = [(item, where.at(item.start_mark.line)) for item in node.value]
                return Node([self._convert(*place, (*path, i)) for i, place in enumerate(places)], where)
            case yaml.ScalarNode(value=text), tag if tag == _UNQUOTED:
                value = _unquoted(text, where, path)
                return Node(expand_here(text, where.folder) if value is text else value, where, text)
            case yaml.ScalarNode(value=text), "!!str":
                return Node(expand_here(text, where.folder), where)
            case yaml.ScalarNode(value=text), "!!int" | "!!float" | "!!bool" as tag:
                if (typed := read_flag(text) if tag == "!!bool" else read_number(text)) is None:
                    raise where.error(dotted(path), f"{text!r} is no {tag.lstrip('!')}")
                return Node(float(typed) if tag == "!!float" else typed, where)
            case yaml.ScalarNode(), "!!null":
                return Node(None, where)
            case yaml.ScalarNode(value=text), "!live":
                return Node(Live(text), where)
            case yaml.ScalarNode(value=text), "!include":
                return self.read(_named_file(Node(text, where), dotted(path)), where, dotted(path), path)
            case _, tag:
                hint = "`!include FILE` reads another file"
                raise where.error(dotted(path), f"cannot use the tag {tag} here; {hint}")

    def _entries(self, node: yaml.Node, where: Location, path: KeyPath) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        merged: dict[Any, Node] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            here = where.at(key_node.start_mark.line)
            if not isinstance(key_node, yaml.ScalarNode):
                raise here.error(dotted(path), "a key must be a name or a number")
            key = _unquoted(key_node.value, here, path) if key_node.tag == _UNQUOTED else None
            key = key_node.value if key is None else key
            if key in lines:
                raise here.error(dotted((*path, key)), f"duplicate key, first given on line {lines[key]}")
            lines[key] = key_node.start_mark.line + 1
            value = self._convert(value_node, here, (*path, key))
            if key != "<<" or key_node.tag != _UNQUOTED:
                own[key] = value
                continue
            for base in value.value if isinstance(value.value, list) else [value]:
                if not isinstance(base.value, dict):
                    raise here.error(dotted(path), "`<<` merges mappings only")
                merged = base.value | merged
        return merged | own


def _unquoted(text: str, where: Location, path: KeyPath) -> Any:
    if found := _LOOKALIKES.search(text):
        raise where.error(
            dotted(path),
            f"{text!r} has the typographic character U+{ord(found[0]):04X}; "
            "type a plain space, quote or minus, or put the text in plain quotes if it is meant",
        )
    return read_scalar(text)


def _named_file(node: Node, key: str) -> Path:
    name = node.value
    if isinstance(name, str):  # the other keys are not merged yet, but the environment is there
        name = Resolver(node.holding({}), {}).value(node, (key,))
    if not isinstance(name, str) or not name or "\0" in name:
        raise node.where.error(key, f"must be a file's path, not {describe(name)}")
    return absolute(name, node.where.folder)


class _Composer(yaml.BaseLoader):
    """Parses text into PyYAML's nodes, leaving unquoted scalars for `read_scalar`.

    The scanner decides by `peek` and takes content by `prefix`. Peeking at a disguised copy lets a tab
    separate tokens, as YAML 1.2 allows, and `${a}` stand unquoted inside brackets, with content unchanged.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        spaced = text.replace("\t", " ") + "\0"
        self._disguised = _INTERPOLATION.sub(lambda found: "_" * len(found[0]), spaced)

    def peek(self, index: int = 0) -> str:
        return self._disguised[self.pointer + index]

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        if self.flow_level + len(self.indents) > MAX_DEPTH:  # the parser recurses
            raise yaml.MarkedYAMLError(None, None, f"nested more than {MAX_DEPTH} deep", self.get_mark())
        if self.flow_level or self.peek() == "\0":
            return
        before = self._text[self.pointer - self.column : self.pointer]
        if "\t" in before and before.isspace():
            raise yaml.MarkedYAMLError(None, None, _TAB_PROBLEM, self.get_mark())

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode:
            return _UNQUOTED if implicit[0] else self.DEFAULT_SCALAR_TAG
        return self.DEFAULT_MAPPING_TAG if kind is yaml.MappingNode else self.DEFAULT_SEQUENCE_TAG


def _explain(error: yaml.YAMLError, text: str) -> tuple[int, str]:
    """The line, counted from 0, and the likely cause: PyYAML tells only where it had to give up."""
    if isinstance(error, yaml.reader.ReaderError):
        return text.count("\n", 0, error.position), f"it has the control character {error.character:#04x}"
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None
    line, start = error.problem_mark.line, error.context_mark
    lines = text.split("\n")[: line + 1]
    if re.match(r" *\t\s*\S", lines[-1]):
        return line, _TAB_PROBLEM
    if lines[-1].startswith("```"):
        return line, "this is Markdown's code fence; remove the lines with ```"
    for number in range(len(lines) - 1, max(len(lines) - 3, -1), -1):
        if found := _LOOKALIKES.search(lines[number].partition("#")[0]):
            return number, f"it has the typographic character U+{ord(found[0]):04X}; type the line again"
    if start is not None and start.line != line:
        return line, f"{error.problem}, {error.context} from line {start.line + 1}"
    if str(error.problem).startswith("mapping values"):
        return line, f"{error.problem}; check the indentation, and that a space follows each key's colon"
    return line, str(error.problem)


class _Dumper(yaml.SafeDumper):
    """PyYAML quotes what YAML 1.1 would misread. This also quotes what our own reader would."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, Live):
            return self.represent_scalar("!live", data.label)
        if isinstance(data, str):
            is_special = data == MISSING or _LOOKALIKES.search(data) or not data.isprintable()
            if is_special or not isinstance(read_scalar(data), str):
                return self.represent_scalar(_STANDARD_TAG + "str", data, style='"')
        return super().represent_data(data)


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1_000_000)
