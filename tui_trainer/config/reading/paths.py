"""Makes file targets and our own path arguments absolute, so that a config runs from any folder.

A run lists the user's files under those paths, as far as they hold no value from the environment.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from tui_trainer.config.reading.interpolation import Resolver, without_digests
from tui_trainer.config.reading.tree import Node, escape, is_component_key
from tui_trainer.config.values import TARGET, VALUE, KeyPath

OWN_PACKAGE = "tui_trainer"
PATH_ARGUMENT = re.compile(r"root|path|\w+_(path|dir|file)")

FILE_TARGET = re.compile(r"(.+\.py):([\w.]+)", re.DOTALL)
FOLDER_TARGET = re.compile(r"(/.*):([\w.]+)", re.DOTALL)  # a dotted path, and the folder that it starts in
_DOTTED_TARGET = re.compile(r"\w+(\.\w+)+")
_VARIABLE = re.compile(r"\$\{env:([^}]+)\}")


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
    node: Node, resolver: Resolver, path: KeyPath = (), in_spec: bool = False, ours: bool = False
) -> Node:
    """`ours` holds among the arguments of a component of this package."""
    if isinstance(node.value, str):
        if path[-1] in (TARGET, VALUE) or (not in_spec and (is_component_key(path) or path == ("metrics",))):
            return _rewritten(node, resolver.value(node, path), anchored_target)
        if ours and PATH_ARGUMENT.fullmatch(str(path[-1])):
            return _rewritten(node, resolver.value(node, path), _anchored_path)
        if ours and FILE_TARGET.fullmatch(str(value := resolver.value(node, path))):
            return _rewritten(node, value, anchored_target)
    if node.is_spec:
        target = TARGET in node.value and resolver.value(node.value[TARGET], (*path, TARGET))
        # Short names of torch's classes pass too: none of those takes a path.
        ours = isinstance(target, str) and (target.isidentifier() or target.startswith(f"{OWN_PACKAGE}."))
    return node.map(lambda key, child: anchor(child, resolver, (*path, key), in_spec or node.is_spec, ours))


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


class SourceNames:
    """A file goes by its path, except that a folder from the environment goes by its `${env:NAME}`."""

    def __init__(self, masked_values: Iterable[tuple[object, str]]) -> None:
        """Takes each value that the environment has a part in, and its mask."""
        folders = filter(None, (_hidden_folder(str(value), mask) for value, mask in masked_values))
        self._folders = dict(sorted(folders, key=lambda pair: -len(pair[1].parts)))

    def name_of(self, file: Path) -> str:
        real = absolute(file, Path.cwd())
        for label, folder in self._folders.items():
            if real.is_relative_to(folder):
                return str(Path(label) / real.relative_to(folder))
        return str(real)

    def file_of(self, name: str) -> Path:
        for label, folder in self._folders.items():
            if name.startswith(f"{label}/"):
                return folder / name.removeprefix(f"{label}/")
        return Path(name)

    def copy_of(self, file: Path, source_copies: Path) -> Path:
        """Folders are mirrored, under names that a package can have, so copies can import each other."""
        copies, real = absolute(source_copies, Path.cwd()), absolute(file, Path.cwd())
        if real.is_relative_to(copies):
            return real
        return copies / os.path.normpath("/" + _VARIABLE.sub(r"env_\1", self.name_of(real))).lstrip("/")


def _hidden_folder(target: str, mask: str) -> tuple[str, Path] | None:
    """The part of a file target up to its last variable, as it was written and as a folder."""
    if not (file := FILE_TARGET.fullmatch(target)) or not target.startswith(("/", "~")):
        return None
    template = without_digests(mask)
    literal = _VARIABLE.split(template)[-1]
    if "/" in literal:
        below = literal[literal.index("/") :]
        label, folder = template.removesuffix(below), target.removesuffix(below)
    else:  # the variable reaches into the file's own name
        label, folder = template.removesuffix(literal), str(Path(file[1]).parent)
    return str(Path(file_name(label))), absolute(f"{folder}/_", Path.cwd()).parent
