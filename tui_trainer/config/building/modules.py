"""Imports the user's files under their own names, while keeping different projects apart.

Python has one table of modules, but two configs in one process may each have a `nets.py`. The one in use
holds the plain name. The other moves to an alias that spells its file's path, so its objects still pickle
and a spawned loader worker can still import them.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from tui_trainer.config.reading.paths import OWN_PACKAGE

__path__: list[str] = []  # makes this a package, so that aliases can be its submodules
ALIAS_PREFIX = f"{__name__}._"

_folders: set[Path] = set()
_imported: dict[Path, "_UserFile"] = {}
_nameless: set[Path] = set()  # files whose own name is taken, as types.py's is, and that have an alias only


class _UserFile(SourceFileLoader):
    """Loads a file and remembers it. A folder without `__init__.py` loads as if it had an empty one."""

    def __init__(self, name: str, file: Path, folder: Path) -> None:
        super().__init__(name, str(file))
        self.file, self.folder = file, folder  # the folder is the entry of sys.path that it came from

    def get_code(self, fullname: str) -> CodeType:
        """From the source each time: cached bytecode misses an edit within the same second."""
        self.source = self.file.read_bytes() if self.file.exists() else None
        return self.source_to_code(self.source or b"", self.path)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.module = module
        _imported[self.file] = self

    def is_edited(self) -> bool:
        try:
            return self.file.read_bytes() != self.source
        except OSError:
            return self.source is not None


def import_file(file: Path) -> ModuleType:
    """The file as a module. It can import its neighbours, and the rest of a package that it is part of."""
    folder, parts = _import_path(file)
    if folder != file.parent:
        add_fallback(file.parent)
    if parts and "." not in parts[-1] and enter(folder, parts[0]):
        module = importlib.import_module(".".join(parts))
        if module.__file__ and file.samefile(module.__file__):
            return module
    enter(folder, "")
    _nameless.add(file)
    return importlib.import_module(_alias(file))


def _import_path(file: Path) -> tuple[Path, list[str]]:
    """The folder that the file's dotted name starts in, and that name's parts."""
    parts = [] if file.name == "__init__.py" else [file.stem]
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    return folder, parts


def enter(folder: Path, name: str) -> bool:
    """Gives the folder's files their plain names. Tells whether `name` is free to mean the one in there."""
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))
    _folders.add(folder)
    importlib.invalidate_caches()
    for file, entry in _imported.items():
        top = entry.name.partition(".")[0]
        if entry.folder != folder and _holds(folder, top) and sys.modules.get(entry.name) is entry.module:
            _rename(entry.module, entry.name, _alias(file))
    for file, entry in _imported.items():
        if entry.folder == folder and entry.name not in sys.modules:
            _rename(entry.module, _alias(file), entry.name)
    if name not in sys.modules:
        return name not in sys.stdlib_module_names
    module = sys.modules[name]
    places = filter(None, [getattr(module, "__file__", None), *getattr(module, "__path__", ())])
    own = {os.path.realpath(folder / name), os.path.realpath(folder / f"{name}.py")}
    return any(os.path.realpath(place) in own for place in places)


def add_fallback(folder: Path) -> None:
    """Lets imports that nothing else answers be found in this folder."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _folders.add(folder)


def forget_if_edited() -> None:
    """After an edit all files are imported anew, since any may hold on to the edited one's classes."""
    if not any(entry.is_edited() for entry in _imported.values()):
        return
    for file, entry in _imported.items():
        for name in (entry.name, _alias(file)):
            if sys.modules.get(name) is entry.module:
                del sys.modules[name]
    _imported.clear()


def _holds(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))


def _alias(file: Path) -> str:
    return ALIAS_PREFIX + os.fsencode(file).hex()


def _rename(module: ModuleType, old: str, new: str) -> None:
    if sys.modules.get(old) is module:
        del sys.modules[old]
    sys.modules[new] = module
    for value in list(vars(module).values()):
        if isinstance(value, type | FunctionType) and value.__module__ == old:
            value.__module__ = new  # pickle finds a class by this


class _AliasLoader(Loader):
    """Imports an alias in a new process, and leaves the plain names as they were: a pickle may hold both."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        folder, _ = _import_path(self._file)
        path, before = list(sys.path), dict(sys.modules)
        hidden = {name: sys.modules.pop(name) for name in before if _is_rival(name, folder)}
        try:
            imported = import_file(self._file)
        finally:
            for file, entry in _imported.items():
                if entry.folder == folder and before.get(entry.name) is not entry.module:
                    _rename(entry.module, entry.name, _alias(file))
            sys.modules.update(hidden)
            sys.path[:] = path
        sys.modules[module.__name__] = imported


def _is_rival(name: str, folder: Path) -> bool:
    """Whether it is another project's module, under a name that this folder has too."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or not _holds(folder, top):
        return False
    return "site-packages" not in str(getattr(sys.modules[name], "__file__", ""))


class _Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith(ALIAS_PREFIX):
            file = Path(os.fsdecode(bytes.fromhex(fullname.removeprefix(ALIAS_PREFIX))))
            if file not in _nameless:
                return ModuleSpec(fullname, _AliasLoader(file))
            loader = _UserFile(fullname, file, file.parent)
            return spec_from_file_location(fullname, file, loader=loader, submodule_search_locations=None)
        top = fullname.partition(".")[0]
        if top == OWN_PACKAGE or not _folders:
            return None
        if top in sys.stdlib_module_names:  # a user's profile.py must not answer a library's import
            return PathFinder.find_spec(fullname, path or [p for p in sys.path if Path(p) not in _folders])
        spec = PathFinder.find_spec(fullname, path, target)
        if spec is not None and isinstance(spec.loader, SourceFileLoader | None):
            place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "/"))
            if (folder := Path(*place.parts[: -len(fullname.split("."))])) in _folders:
                spec.loader = _UserFile(fullname, Path(spec.origin or place / "__init__.py"), folder)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
