"""Makes file targets and our own path arguments absolute, so that a config runs from any folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tui_trainer.config.fields import TARGET
from tui_trainer.config.reading.tree import KeyPath, Node, escape, is_component_key

OWN_PACKAGE = "tui_trainer"
PATH_ARGUMENT = re.compile(r"root|path|\w+_(path|dir|file)")

FILE_TARGET = re.compile(r"(.+\.py):([\w.]+)", re.DOTALL)
FOLDER_TARGET = re.compile(r"(/.*):([\w.]+)", re.DOTALL)  # a dotted path, and the folder that it starts in
_DOTTED_TARGET = re.compile(r"\w+(\.\w+)+")

Resolve = Callable[[Node, KeyPath], Any]


def file_name(text: str) -> str:
    """Where the locale cannot spell a name, it means the file that has it in UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def absolute(path: str | Path, folder: Path) -> Path:
    """Links are followed in the folders, but the last part keeps the name that it was given."""
    joined = folder / os.path.expanduser(file_name(str(path)))  # noqa: PTH111 (Path's raises on ~nobody)
    if joined.name == "..":
        return Path(os.path.realpath(joined))
    return Path(os.path.realpath(joined.parent), joined.name)


def anchored_target(target: str, folder: Path) -> str:
    target = target.strip()
    if "\0" in target or target.endswith(".py"):
        return target
    if file := FILE_TARGET.fullmatch(target):
        return f"{_as_text(absolute(file[1], folder))}:{file[2]}"
    if _DOTTED_TARGET.fullmatch(target) and not target.startswith(f"{OWN_PACKAGE}."):
        for start in (folder, Path.cwd()):
            if module_file(start, target):
                return f"{_as_text(start)}:{target}"
    return target


def _as_text(path: Path) -> str:
    """Undoes `file_name`, so that a saved config says the same in every locale."""
    return str(path).encode(errors="surrogateescape").decode(errors="surrogateescape")


def module_file(folder: Path, target: str) -> Path | None:
    """The innermost Python file under `folder` that a dotted path leads through."""
    parts = target.split(".")
    for length in range(len(parts) - 1, 0, -1):
        base = folder.joinpath(*parts[:length])
        for file in (base / "__init__.py", base.with_suffix(".py")):
            if os.path.isfile(file):  # noqa: PTH113 (Path's raises on a name that is too long)
                return file
    return None


def anchor(
    node: Node, resolve: Resolve, path: KeyPath = (), *, in_spec: bool = False, ours: bool = False
) -> Node:
    """`ours` holds among the arguments of a component of this package."""
    if isinstance(node.value, str):
        if path[-1] == TARGET or (not in_spec and (is_component_key(path) or path == ("metrics",))):
            return _rewritten(node, resolve(node, path), anchored_target)
        if ours and PATH_ARGUMENT.fullmatch(str(path[-1])):
            return _rewritten(node, resolve(node, path), _anchored_path)
        if ours and FILE_TARGET.fullmatch(str(value := resolve(node, path))):
            return _rewritten(node, value, anchored_target)
        return node
    if node.is_spec:
        in_spec, ours = True, TARGET in node.value and _is_ours(resolve(node.value[TARGET], (*path, TARGET)))
    return node.map(lambda key, child: anchor(child, resolve, (*path, key), in_spec=in_spec, ours=ours))


def _is_ours(target: object) -> bool:
    """Short names of torch's classes pass too: none of those takes a path."""
    return isinstance(target, str) and (target.isidentifier() or target.startswith(f"{OWN_PACKAGE}."))


def _anchored_path(path: str, folder: Path) -> str:
    return path if not path or "://" in path or "\0" in path else str(absolute(path, folder))


def _rewritten(node: Node, value: object, anchored: Callable[[str, Path], str]) -> Node:
    if not isinstance(value, str) or (result := anchored(value, node.where.folder)) == value:
        return node
    if "${" not in node.value:
        return node.holding(escape(result))
    # The ${...} must stay, since it may be a secret, so the folder goes in front of it.
    if value.startswith(("/", "~")):
        return node
    prefix = result.removesuffix(value) if result.endswith(f":{value}") else f"{node.where.folder}/"
    return node.holding(escape(prefix) + node.value)
