"""Gives `${a.b}`, `${env:NAME}` and `${here}` their values."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tui_trainer.config.errors import did_you_mean
from tui_trainer.config.reading.tree import MARKER, MAX_DEPTH, MAX_VALUES, Live, Node, match_key
from tui_trainer.config.values import KeyPath, Scalar, describe, dotted, map_items, read_scalar, walk

MISSING = "???"  # Hydra's mark for a value that is still to be given

_ENVIRONMENT = re.compile(r"(?:oc\.)?env:\s*([^,\s]+)\s*(?:,(.*))?")
_DIGEST = re.compile(r"(\$\{env:[^}]+\})#[0-9a-f]{1,12}")
_MAX_CHARACTERS = 10_000_000
_TOO_LARGE = "its ${...} expand past the limit of a config's size"


def without_digests(masked: str) -> str:
    return _DIGEST.sub(r"\1", masked)


class Resolver:
    """Turns nodes into plain values, in which live objects stay wrapped.

    `defaults` answers for keys that nobody wrote. With `masked`, a variable gives its name and a digest.
    """

    def __init__(self, root: Node, defaults: Mapping[str, Any], *, masked: bool = False) -> None:
        self.variables: dict[str, str] = {}  # those read from the environment so far
        self.referenced: set[KeyPath] = set()
        self._root, self._defaults, self._masked = root, defaults, masked
        self._under_way: list[KeyPath] = []
        self._values = self._characters = 0

    def value(self, node: Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > 2 * MAX_VALUES:
            raise node.error(path, _TOO_LARGE)
        if path in self._under_way:
            cycle = " -> ".join(map(dotted, [*self._under_way[self._under_way.index(path) :], path]))
            raise node.error(path, f"refers to itself in a cycle: {cycle}")
        if len(self._under_way) > 2 * MAX_DEPTH:
            raise node.error(path, f"its ${{...}} are nested more than {2 * MAX_DEPTH} deep")
        if node.spelling == MISSING:
            raise node.error(path, f"is still ???; give it a value, as in {dotted(path)}=VALUE")
        if isinstance(value := node.value, Live) and value.object is None:
            raise node.error(
                path,
                f"was a live object ({value.label}) passed from Python, which cannot be rebuilt from a file; "
                "call fit() again, or give this key a _target_",
            )
        self._under_way.append(path)
        if isinstance(value, str) and "${" in value:
            value = self._text(node, path)
        else:
            value = map_items(value, lambda key, child: self.value(child, (*path, key)))
        self._under_way.pop()
        return value

    def _text(self, node: Node, path: KeyPath) -> Any:
        if (whole := MARKER.fullmatch(node.value)) and whole[1] is not None:
            return self._evaluate(whole[1].strip(), node, path)

        def substitute(found: re.Match[str]) -> str:
            if found[0] == "\\${":
                return "${"
            if found[1] is None:
                raise node.error(path, "a `${` is not closed, or is nested; `\\${` is a literal")
            value = self._evaluate(found[1].strip(), node, path, as_text=True)
            if not isinstance(value, Scalar):
                raise node.error(path, f"{found[0]} is no text or number, so cannot be in text")
            text = value if isinstance(value, str) else describe(value)
            self._characters += len(text)
            if self._characters > _MAX_CHARACTERS:
                raise node.error(path, _TOO_LARGE)
            return text

        return MARKER.sub(substitute, node.value)

    def _evaluate(self, expression: str, node: Node, path: KeyPath, as_text: bool = False) -> Any:
        if variable := _ENVIRONMENT.fullmatch(expression):
            text = self._variable(variable[1], variable[2], node, path)
            stays_text = as_text or re.fullmatch(r"|~|0\w+", text)  # an empty one, or an id such as 007
            return text if stays_text else read_scalar(text)
        if expression == "here":
            return str(node.where.folder)
        if ":" in expression:
            known = "${a.b}, ${env:NAME} and ${here}"
            raise node.error(path, f"${{{expression}}} is not known; there are {known}")
        name = expression.lstrip(".")
        levels_up = len(expression) - len(name)  # as in Hydra, ${.a} is a sibling
        start = map(str, path[:-levels_up]) if levels_up else ()
        parts = [*start, *re.sub(r"\[(\d+)\]", r".\1", name).split(".")]
        try:
            return self._look_up(parts)
        except KeyError:
            hint = did_you_mean(".".join(parts), (dotted(other) for other, _ in walk(self._root.plain())))
            raise node.error(path, f"${{{expression}}} names no value{hint}") from None

    def _look_up(self, parts: Sequence[str]) -> Any:
        node, rest = self._root, parts
        path: KeyPath = ()
        while found := match_key(node.value, rest):
            key, rest = found
            node, path = node.value[key], (*path, key)
        if rest and not isinstance(node.value, str):
            return _descend(self._defaults, parts)
        self.referenced.add(path)
        return _descend(self.value(node, path), rest)

    def _variable(self, name: str, default: str | None, node: Node, path: KeyPath) -> str:
        if name not in os.environ:
            if default is None:
                raise node.error(path, f"the environment variable {name} is not set")
            return default.strip().strip("'\"")
        value = self.variables[name] = os.environ[name]
        if not self._masked:
            return value
        return f"${{env:{name}}}#{hashlib.sha256(os.fsencode(f'{name}={value}')).hexdigest()[:12]}"


def _descend(value: Any, parts: Sequence[str]) -> Any:
    while parts:
        if (found := match_key(value, parts)) is None:
            raise KeyError(parts[0])
        value, parts = value[found[0]], found[1]
    return value
