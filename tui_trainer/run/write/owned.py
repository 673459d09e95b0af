"""The folder of a run that trains in this process."""

import contextlib
import itertools
import os
import threading
import time
import weakref
from pathlib import Path
from typing import BinaryIO

from tui_trainer.run.commands import Command
from tui_trainer.run.files import AppendOnlyFile, FileLock, copy_open_file, link_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.tracking import TrackedFolder
from tui_trainer.run.write.reporter import Reporter

_DELETING_SECONDS = 0.5  # `rm -r runs` fails if a folder appears in there before it is done
_MOST_FILES_KEPT = 256  # each takes a descriptor

_owned: "weakref.WeakValueDictionary[int, OwnedFolder]" = weakref.WeakValueDictionary()


class OwnedFolder(TrackedFolder):
    """For the process that holds the lock. It rebuilds a deleted run from the files that it keeps open."""

    def __init__(
        self, folder: RunFolder, lock: FileLock, reporter: Reporter, group: RunFolder | None
    ) -> None:
        """`group` is the folder of the group of runs that this one lies in."""
        super().__init__(folder)
        self._lock, self._reporter, self._group = lock, reporter, group
        self._kept: dict[Path, tuple[BinaryIO, str]] = {}  # each with the name of the file, if it is a link
        self._appended: dict[Path, AppendOnlyFile] = {}
        self._has_failed = False
        _owned[id(self)] = self
        self.keep(self.identity_file, self.config, self.last, self.best, *self.source.rglob("*.py"))

    def keep(self, *files: Path) -> None:
        with self._looking:
            for file in files if self._closer.alive else ():
                with contextlib.suppress(OSError, ValueError):  # it is not there, or has moved just now
                    name = file.relative_to(self._path)
                    if name in self._kept:
                        self._kept.pop(name)[0].close()
                    if len(self._kept) < _MOST_FILES_KEPT:
                        self._kept[name] = file.open("rb", buffering=0), file.resolve().name

    def appending(self, path: Path, limit: int | None = None) -> AppendOnlyFile:
        with self._looking:
            file = self._appended[path.relative_to(self._path)] = super().appending(path, limit)
            return file

    def changed_at(self) -> int:
        """Moves on when a file comes or goes, in one call to the system."""
        with self._looking:
            return os.fstat(self._directory).st_ctime_ns

    def release(self) -> None:
        """Unlocks the run. From here on this is a plain path."""
        with self._looking:
            self._lock.release()
            self._closer()
            for file, _ in self._kept.values():
                file.close()

    def _is_at(self, path: Path) -> bool:
        """A directory that was emptied, lock and all, may have been taken by another process."""
        return super()._is_at(path) and not self._lock.is_replaced_by(RunFolder(path).lock_file)

    def _follow(self) -> bool:
        before = RunFolder(self._path)
        if (found := super()._follow()) and self._group is None:
            self._reporter.say(f"{before} was moved, and the run goes on in {RunFolder(self._path)}")
        return found

    def _recover(self) -> bool:
        if not self._has_failed:
            time.sleep(_DELETING_SECONDS)
        if self._is_at(self._path):
            return True
        before = RunFolder(self._path)
        try:
            self._rebuild(RunFolder(self._new_directory()))
        except OSError as error:
            self._reporter.alert("folder", f"{before} was deleted, and cannot be rescued: {error.strerror}")
            self._has_failed = True
            return False
        self._has_failed = False
        self._reporter.alert("folder", f"{before} was deleted: the run is rescued, and goes on in {self}")
        self._reporter.commands.put(Command("save", source="the rescue"))
        return True

    def _new_directory(self) -> Path:
        """`RUN.rescued`, or else `RUN.rescued-2` and so on. A member takes its old name in its group."""
        name = self._path.name
        parent, first = (self._path.parent, []) if self._group is None else (self._group.path, [name])
        numbered = (f"{name}.rescued-{number}" for number in itertools.count(2))
        for choice in itertools.chain(first, [f"{name}.rescued"], numbered):
            with contextlib.suppress(FileExistsError):
                (parent / choice).mkdir(parents=self._group is None)
                break
        return parent / choice

    def _rebuild(self, new: RunFolder) -> None:
        """A file that cannot be copied is no reason to do without the others."""
        self._lock.move_to(new.lock_file)
        for name, appended in self._appended.items():
            with contextlib.suppress(OSError, ValueError):
                (new.path / name).parent.mkdir(parents=True, exist_ok=True)
                appended.carry_to(new.path / name)
        for name, (file, real_name) in self._kept.items():
            path = new.path / name
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                if path != new.identity_file and not path.with_name(real_name).exists():
                    copy_open_file(file, path.with_name(real_name))
                if path.name != real_name:
                    link_whole(path, path.with_name(real_name))
        copy_open_file(self._kept[Path(new.identity_file.name)][0], new.identity_file)  # readers come now
        self._move_to(new.path)
        self.keep(*(new.path / name for name in self._kept))


def _release_in_child() -> None:
    """A forked loader worker must not rescue the run, or hold on to the space of old checkpoints."""
    for folder in _owned.values():
        folder._looking = threading.RLock()
        folder.release()


os.register_at_fork(after_in_child=_release_in_child)
