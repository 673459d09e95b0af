"""Tells the user's own Python files from installed ones, and follows their imports."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from tui_trainer.config.building.modules import ALIAS_PREFIX
from tui_trainer.config.reading.paths import OWN_PACKAGE

LIBRARIES = (OWN_PACKAGE, "torch")  # never the user's, even when they run from a checkout


@cache
def _installed_folders() -> list[Path]:
    standard = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    return [Path(folder) for folder in (*standard, *site.getsitepackages(), site.getusersitepackages())]


def user_file(namespace: dict[str, object]) -> Path | None:
    """The file of the module that has these globals, if it is the user's own."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    if name.partition(".")[0] in LIBRARIES and not name.startswith(ALIAS_PREFIX):
        return None
    path = Path(file).absolute()
    if {"site-packages", "dist-packages"} & set(path.parts):
        return None
    return None if any(path.is_relative_to(folder) for folder in _installed_folders()) else path


def reachable(modules: Iterable[ModuleType]) -> dict[Path, ModuleType]:
    """The user's own among these modules, and among the loaded ones that they import.

    The statements are read, because a module that an earlier config loaded is imported without a trace.
    """
    found: dict[Path, ModuleType] = {}
    waiting = list(modules)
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
            try:
                base = resolve_name("." * node.level + (node.module or ""), module.__package__)
            except ImportError:
                continue
            yield from (f"{base}.{alias.name}" for alias in node.names)
