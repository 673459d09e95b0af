"""Finds the class or function that a `_target_` names, and the user's own files that it comes from."""

import ast
import contextlib
import importlib.util
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from tui_trainer.config.building import modules
from tui_trainer.config.errors import did_you_mean
from tui_trainer.config.reading import paths

LIBRARIES = (paths.OWN_PACKAGE, "torch")  # never the user's, even when they run from a checkout

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*[.:]\w+(\.\w+)*")
_STANDARD_FOLDERS = map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib"))
_INSTALLED_FOLDERS = (*_STANDARD_FOLDERS, *site.getsitepackages(), site.getusersitepackages())


class NotFound(Exception):
    """The text says why. The builder adds the place."""


@dataclass
class Targets:
    _short_names: Mapping[str, str]
    _namespaces: Sequence[str]
    _names: paths.SourceNames
    _copies: Path | None
    _found: dict[str, Any] = field(default_factory=dict)
    _user_modules: dict[Path, ModuleType] = field(default_factory=dict)

    def find(self, target: str) -> Any:
        if target.isidentifier():
            return self._short_name(target)
        if target not in self._found:
            if not self._found:
                modules.forget_if_edited()
            before = set(sys.modules)
            module, self._found[target] = self._import(target)
            new = [sys.modules[name] for name in set(sys.modules) - before]
            self._user_modules |= _reachable([module, *new])
        return self._found[target]

    def user_files(self) -> list[Path]:
        self._user_modules |= _reachable(self._user_modules.values())  # some import only when called
        return sorted(self._user_modules)

    def _short_name(self, name: str) -> Any:
        if name in self._short_names:
            return pkgutil.resolve_name(self._short_names[name])
        known = list(self._short_names)
        for namespace in map(importlib.import_module, self._namespaces):
            if isinstance(found := getattr(namespace, name, None), type):
                return found
            known += (other for other, value in vars(namespace).items() if isinstance(value, type))
        hint = did_you_mean(name, known) or f"; one of your own is written as file.py:{name}"
        raise NotFound(f"`{name}` is no built-in or torch class{hint}")

    def _import(self, target: str) -> tuple[ModuleType, Any]:
        if file := paths.FILE_TARGET.fullmatch(target):
            module = modules.import_file(self._existing(paths.absolute(file[1], Path.cwd())))
            return module, _attribute(module, file[2].split("."), file[1])
        if local := paths.FOLDER_TARGET.fullmatch(target):
            return self._import_from(Path(paths.file_name(local[1])), local[2])
        if _IMPORT_PATH.fullmatch(target) and not target.endswith(".py"):
            return _import_path(target.replace(":", "."))
        raise NotFound(f"{target!r} is no target; write file.py:name, a dotted import path or a short name")

    def _import_from(self, folder: Path, target: str) -> tuple[ModuleType, Any]:
        copy = self._copy_of(folder)
        start = next((place for place in (folder, copy) if paths.module_file(place, target)), None)
        if start is None:
            raise NotFound(f"{folder} has no file for {target}")
        top, *rest = target.split(".")
        if modules.enter(start, top):
            return _import_path(target)
        if not (start / f"{top}.py").is_file():
            raise NotFound(f"the folder {start / top} has the name of a module that is already imported")
        module = modules.import_file(start / f"{top}.py")
        return module, _attribute(module, rest, top)

    def _copy_of(self, path: Path) -> Path:
        return self._names.copy_of(path, self._copies) if self._copies else path

    def _existing(self, file: Path) -> Path:
        copy = self._copy_of(file)
        try:
            found = next((place for place in (file, copy) if place.is_file()), None)
        except OSError as error:
            raise NotFound(f"cannot read {file}: {error.strerror}") from None
        if found is None:
            hint = did_you_mean(file.name, (other.name for other in file.parent.glob("*.py")))
            raise NotFound(f"there is no file {file}{hint}")
        # `python -m` would let the file import from the working folder, so the installed command does too.
        modules.add_fallback(Path.cwd())
        if self._copies and found == copy:
            modules.add_fallback(self._copy_of(Path.cwd()))
        elif copy != file and copy.parent.is_dir():  # for a neighbour that is gone
            modules.add_fallback(copy.parent)
        return found


def _import_path(target: str) -> tuple[ModuleType, Any]:
    """`pkgutil.resolve_name` would take a module whose own imports fail for one that is not there."""
    name, *rest = target.split(".")
    if not _exists(name):
        raise NotFound(f"there is no module `{name}`; install it, or name your own file as file.py:name")
    module = importlib.import_module(name)
    # A package may bind a submodule's name to a function, so the last part is an attribute if it can be.
    while len(rest) > 1 and hasattr(module, "__path__") and _exists(f"{name}.{rest[0]}"):
        name += f".{rest.pop(0)}"
        module = importlib.import_module(name)
    return module, _attribute(module, rest, name)


def _exists(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _attribute(holder: Any, names: Sequence[str], where: str) -> Any:
    for name in names:
        if not hasattr(holder, name):
            raise NotFound(f"{where} has no `{name}`{did_you_mean(name, dir(holder))}")
        holder, where = getattr(holder, name), name
    return holder


def user_file(namespace: dict[str, object]) -> Path | None:
    """The file of the module that has these globals, if it is the user's own."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    if name.partition(".")[0] in LIBRARIES and not name.startswith(modules.ALIAS_PREFIX):
        return None
    path = Path(file).absolute()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return None if is_installed or any(map(path.is_relative_to, _INSTALLED_FOLDERS)) else path


def _reachable(roots: Iterable[ModuleType]) -> dict[Path, ModuleType]:
    """The user's own among these modules, and among the loaded ones that they import.

    The statements are read, because a module that an earlier config loaded is imported without a trace.
    """
    found: dict[Path, ModuleType] = {}
    waiting = list(roots)
    while waiting:
        module = waiting.pop()
        file = user_file(getattr(module, "__dict__", {}))
        if file is None or file in found or not file.is_file():
            continue
        found[file] = module
        for name in _imported_names(file, module):
            parts = name.split(".")
            packages = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
            waiting += filter(None, map(sys.modules.get, packages))
    return found


def _imported_names(file: Path, module: ModuleType) -> Iterator[str]:
    yield module.__package__ or ""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # it is being edited
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                yield from (f"{base}.{alias.name}" for alias in node.names)
