"""Lays later files and overrides over earlier ones."""

from collections.abc import Sequence
from pathlib import Path

from tui_trainer.config.errors import ConfigError, Location, did_you_mean
from tui_trainer.config.reading.interpolation import MISSING
from tui_trainer.config.reading.paths import anchored_target
from tui_trainer.config.reading.reader import Reader
from tui_trainer.config.reading.tree import MAX_DEPTH, Live, Node, long_form, match_key
from tui_trainer.config.schema import DEFAULTS, SETTINGS_BY_KEY
from tui_trainer.config.values import TARGET, KeyPath, dotted, items_of, read_scalar, walk

_OVERRIDE = "override"
_SECTIONS = {dotted(path) for path, default in walk(DEFAULTS) if isinstance(default, dict)}


def merge(old: Node | None, new: Node, path: KeyPath = (), in_spec: bool = False) -> Node:
    if old is None:
        return new
    if new.spelling == "" and dotted(path) in _SECTIONS:  # a heading whose lines are commented out
        return old
    below, above = (old, new) if in_spec else (long_form(old, path), long_form(new, path))
    if not (isinstance(below.value, dict) and isinstance(above.value, dict)) or _replaces(below, above, path):
        return new
    in_spec = in_spec or below.is_spec or above.is_spec
    entries = dict(below.value)
    if path == ("monitor",) and _has_mode_of_another_name(entries, above.value):
        del entries["mode"]
    for key, child in above.value.items():
        entries[key] = merge(entries.get(key), child, (*path, key), in_spec)
    return above.holding(entries)


def _replaces(old: Node, new: Node, path: KeyPath) -> bool:
    holds_sets = path[:2] in (("data", "val"), ("data", "test"))
    if not new.is_spec:  # new arguments, unless they are more sets of the old one's kind
        inner = (child for child in new.value.values() if child.is_spec)
        return holds_sets and len(path) == 2 and any(_target(child) == _target(old) for child in inner)
    if not old.is_spec:  # arguments that wait for a target are kept, but a mapping of sets is not that
        return TARGET not in new.value or holds_sets
    return _target(old) != _target(new)


def _has_mode_of_another_name(old: dict[str, Node], new: dict[str, Node]) -> bool:
    """A mode says which way one figure is better. Inherited by another, it may pick the worst weights."""
    if not ("name" in old and "mode" in old and "name" in new):
        return False
    name, mode = old["name"], old["mode"]
    is_given_first = mode.where.source == _OVERRIDE != name.where.source  # monitor.mode=max monitor.name=...
    return name.value not in (new["name"].value, MISSING, None) and not is_given_first


def _target(spec: Node) -> object:
    if (target := spec.value.get(TARGET)) is None:
        return object()  # equal to no other
    if isinstance(target.value, Live):
        return id(target.value.object)
    return anchored_target(str(target.plain()), target.where.folder)


def apply_override(root: Node, override: str, reader: Reader) -> Node:
    key, equals, text = override.partition("=")
    key = key.strip()
    where = Location(_OVERRIDE, Path.cwd())
    if key.startswith("~") and not equals:
        return _delete(root, key_parts(key[1:], where), (), where)
    if not equals:
        raise ConfigError(f"override {override!r} must be KEY=VALUE, or ~KEY to delete")
    parts = key_parts(key.lstrip("+"), where)  # Hydra's users mark new keys with a plus
    value = reader.parse(text, where, tuple(parts))
    if value.spelling == "" and text.strip():  # such as `name=#1`, which YAML takes for a comment
        value = Node(text, where)
    return assign(root, parts, value)


def key_parts(key: str, where: Location) -> list[str]:
    parts = key.split(".")
    if not all(parts) or len(parts) > MAX_DEPTH or key.startswith("~"):
        raise where.error("", f"{key!r} is no key; one looks like train.epochs")
    return parts


def assign(
    node: Node | None, parts: Sequence[str], value: Node, path: KeyPath = (), in_spec: bool = False
) -> Node:
    """`node` with `value` merged in at the dotted key."""
    if not parts:
        return merge(node, value, path, in_spec)
    if parts == [TARGET] or (path, parts) == (("monitor",), ["name"]):  # these bear on the keys beside them
        return merge(node, value.holding({parts[0]: value}), path, in_spec)
    if node is not None and not in_spec:
        node = long_form(node, path)
    if node is not None and isinstance(node.value, Live):
        raise value.error((*path, *parts), f"{dotted(path)} is a live object, which has no keys")
    if node is None or not isinstance(node.value, dict | list):
        node = value.holding({})
    found = match_key(node.value, parts)
    if found is None and isinstance(node.value, list):
        raise value.error((*path, *parts), f"{dotted(path)} is a list of {len(node.value)}, numbered from 0")
    key, rest = found or (read_scalar(parts[0]) if parts[0].isdecimal() else parts[0], parts[1:])
    children = dict(items_of(node.value))
    children[key] = assign(children.get(key), rest, value, (*path, key), in_spec or node.is_spec)
    return node.with_children(children)


def _delete(node: Node, parts: Sequence[str], path: KeyPath, where: Location) -> Node:
    children = dict(items_of(node.value))
    if (found := match_key(node.value, parts)) is None:
        key = dotted((*path, *parts))
        if key in SETTINGS_BY_KEY:
            return node
        raise where.error(key, f"there is no such key to delete{did_you_mean(parts[0], children)}")
    key, rest = found
    if rest:
        children[key] = _delete(children[key], rest, (*path, key), where)
    else:
        del children[key]
    return node.with_children(children)
