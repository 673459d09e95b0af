"""Follows a live run's folder, which may be moved, or deleted and its name used again.

Whoever asks a `TrackedFolder` for a path gets the directory's present place, so paths must not be kept.
"""

import contextlib
import errno
import os
import threading
import weakref
from pathlib import Path
from typing import Any

from tui_trainer.errors import Refusal
from tui_trainer.run import linux
from tui_trainer.run.folder import RunFolder

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def tracked(folder: RunFolder) -> RunFolder:
    """For a process that does not own the run. On a host that lacks the folder there is nothing to track."""
    try:
        return TrackedFolder(folder)
    except (OSError, Refusal):
        return folder


class TrackedFolder(RunFolder):
    """Follows the run when it is moved or rescued, and never leads to another run that took its place."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder.path)
        self._id = folder.read_identity().id
        self._looking = threading.RLock()
        self._open(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        return tracked, (RunFolder(self.path),)

    @property
    def path(self) -> Path:
        with self._looking:
            if self._closer.alive and not (self._is_at(self._path) or self._follow()):
                return self._path if self._recover() else self._path.with_name(f"{self._path.name} (deleted)")
            return self._path

    def _open(self, path: Path) -> None:
        """While it is open, no other directory can get its inode number."""
        self._directory = os.open(path, os.O_RDONLY)
        self._closer = weakref.finalize(self, os.close, self._directory)
        self._inode, self._path = os.fstat(self._directory), path

    def _move_to(self, path: Path) -> None:
        close_the_old = self._closer
        self._open(path)
        close_the_old()

    def _is_at(self, path: Path) -> bool:
        try:
            RunFolder(path).identity_file.stat()
            return os.path.samestat(path.stat(), self._inode)
        except OSError as error:
            return error.errno not in _GONE  # a file server that is away has deleted nothing

    def _follow(self) -> bool:
        with contextlib.suppress(OSError):
            if (path := linux.path_of(self._directory)) and self._is_at(path):
                self._path = path
                return True
        return False

    def _recover(self) -> bool:
        """Goes where the owner has rescued the run to."""
        for parent in (self._path.parent, *_rescues_of(self._path.parent)):  # a member goes with its group
            for path in (parent / self._path.name, *_rescues_of(parent / self._path.name)):
                with contextlib.suppress(OSError, Refusal):
                    if RunFolder(path).read_identity().id == self._id:
                        self._move_to(path)
                        return True
        return False


def _rescues_of(path: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return [other for other in path.parent.iterdir() if other.name.startswith(f"{path.name}.rescued")]
    return []
