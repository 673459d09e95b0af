"""Finds the class or function that a `_target_` names."""

import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tui_trainer.config.building import modules
from tui_trainer.config.building.user_files import reachable
from tui_trainer.config.errors import did_you_mean
from tui_trainer.config.reading.paths import FILE_TARGET, FOLDER_TARGET, absolute, file_name, module_file
from tui_trainer.config.source_names import SourceNames

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*[.:]\w+(\.\w+)*")


class NotFound(Exception):
    """The text says why. The builder adds the place."""


class Targets:
    def __init__(
        self,
        short_names: Mapping[str, str],
        namespaces: Sequence[str],
        names: SourceNames,
        source_copies: Path | None,
    ) -> None:
        self._short_names = short_names
        self._namespaces = namespaces
        self._names, self._copies = names, source_copies
        self._found: dict[str, Any] = {}
        self._user_modules: dict[Path, ModuleType] = {}
        self._has_looked_for_edits = False

    def find(self, target: str) -> Any:
        if target.isidentifier():
            return self._short_name(target)
        if target not in self._found:
            if not self._has_looked_for_edits:
                self._has_looked_for_edits = True
                modules.forget_if_edited()
            before = set(sys.modules)
            module, self._found[target] = self._import(target)
            new = [sys.modules[name] for name in set(sys.modules) - before]
            self._user_modules |= reachable([module, *new])
        return self._found[target]

    def user_files(self) -> list[Path]:
        self._user_modules |= reachable(self._user_modules.values())  # some import only when called
        return sorted(self._user_modules)

    def _short_name(self, name: str) -> Any:
        if name in self._short_names:
            module, _, attribute = self._short_names[name].partition(":")
            return getattr(importlib.import_module(module), attribute)
        known = list(self._short_names)
        for namespace in map(importlib.import_module, self._namespaces):
            if isinstance(found := getattr(namespace, name, None), type):
                return found
            known += (other for other, value in vars(namespace).items() if isinstance(value, type))
        hint = did_you_mean(name, known) or f"; one of your own is written as file.py:{name}"
        raise NotFound(f"`{name}` is no built-in or torch class{hint}")

    def _import(self, target: str) -> tuple[ModuleType, Any]:
        if file := FILE_TARGET.fullmatch(target):
            module = modules.import_file(self._existing(absolute(file[1], Path.cwd())))
            return module, _attribute(module, file[2].split("."), file[1])
        if local := FOLDER_TARGET.fullmatch(target):
            return self._import_from(Path(file_name(local[1])), local[2])
        if _IMPORT_PATH.fullmatch(target) and not target.endswith(".py"):
            return _import_path(target.replace(":", "."))
        raise NotFound(f"{target!r} is no target; write file.py:name, a dotted import path or a short name")

    def _import_from(self, folder: Path, target: str) -> tuple[ModuleType, Any]:
        copy = self._copy_of(folder)
        start = next((place for place in (folder, copy) if module_file(place, target)), None)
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
    top, *rest = target.split(".")
    module = _import_if_there(top)
    if module is None:
        raise NotFound(f"there is no module `{top}`; install it, or name your own file as file.py:name")
    # A package may bind a submodule's name to a function, so the last part is an attribute if it can be.
    while len(rest) > 1 and hasattr(module, "__path__"):
        inner = _import_if_there(f"{top}.{rest[0]}")
        if inner is None:
            break
        module, top, rest = inner, f"{top}.{rest[0]}", rest[1:]
    return module, _attribute(module, rest, top)


def _import_if_there(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # the module is there, and one of its own imports failed
            raise
        return None


def _attribute(holder: Any, names: Sequence[str], where: str) -> Any:
    for name in names:
        if not hasattr(holder, name):
            raise NotFound(f"{where} has no `{name}`{did_you_mean(name, dir(holder))}")
        holder, where = getattr(holder, name), name
    return holder
