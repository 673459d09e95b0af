"""The names under which a run lists the user's Python files, and keeps its copies of them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from tui_trainer.config.reading.interpolation import without_digests
from tui_trainer.config.reading.paths import FILE_TARGET, absolute, file_name

_VARIABLE = re.compile(r"\$\{env:([^}]+)\}")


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
