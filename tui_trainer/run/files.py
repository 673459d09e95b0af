"""Files that appear whole or not at all, files that only grow, and locks."""

import contextlib
import fcntl
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_UNFINISHED = ".unfinished"

_held: set["FileLock"] = set()


class AppendOnlyFile:
    """Appends lines. What the disk does not take waits in memory for the next try, up to `limit` bytes."""

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self._file = path.open("a+b", buffering=0)
        self._limit = limit
        self._lock = threading.Lock()
        self.size = self._file.seek(0, os.SEEK_END)  # as far as we have written it
        torn = self.size > 0 and os.pread(self._file.fileno(), 1, self.size - 1) != b"\n"
        self._backlog = bytearray(b"\n" if torn else b"")

    def append(self, data: bytes) -> None:
        """Raises OSError if anything is still unwritten afterwards."""
        with self._lock:
            if self._limit is None or len(self._backlog) < self._limit:
                self._backlog += data
            while self._backlog:
                written = self._file.write(self._backlog)
                self.size += written
                del self._backlog[:written]

    def carry_to(self, path: Path) -> None:
        """Go on in a copy. It works also after the file was deleted."""
        with self._lock:
            copy_open_file(self._file, path)
            with path.open("a+b") as copy:
                os.dup2(copy.fileno(), self._file.fileno(), inheritable=False)

    def share(self) -> None:
        """NFS shows writes to other hosts once any descriptor is closed. Other disks do nothing for it."""
        with contextlib.suppress(OSError):
            os.close(os.dup(self._file.fileno()))

    def sync(self) -> None:
        self.append(b"")
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, then take its place. A durable file also survives a power cut."""
    aside = _aside(path).name
    directory = os.open(path.parent, os.O_RDONLY)  # which may be moved while a large file is written
    try:
        with os.fdopen(os.open(aside, os.O_WRONLY | os.O_CREAT, 0o666, dir_fd=directory), "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(aside, path.name, src_dir_fd=directory, dst_dir_fd=directory)
        if durable:
            with contextlib.suppress(OSError):  # some network file systems cannot; the file itself is safe
                os.fsync(directory)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(aside, dir_fd=directory)
        os.close(directory)


def write_whole(path: Path, data: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(data)


def copy_whole(source: Path, path: Path) -> None:
    with source.open("rb") as original:
        copy_open_file(original, path)


def copy_open_file(original: BinaryIO, path: Path) -> None:
    original.seek(0)
    with replacing(path) as file:
        shutil.copyfileobj(original, file)


def link_whole(path: Path, sibling: Path) -> None:
    """Make `path` a relative link to `sibling`, or a copy where the file system has no links."""
    if path.is_symlink() and path.readlink() == Path(sibling.name):
        return
    aside = _aside(path)
    try:
        aside.symlink_to(sibling.name)
    except OSError:
        copy_whole(sibling, path)
    else:
        aside.replace(path)


def again_if_deleted(write: Callable[[], None]) -> None:
    """For a long write into a live run's folder: the second try finds the folder rescued."""
    try:
        write()
    except FileNotFoundError:
        write()


def remove_unfinished(directory: Path) -> None:
    """Clear away what a killed process was in the middle of writing."""
    for leftover in directory.glob(f".*{_UNFINISHED}"):
        leftover.unlink(missing_ok=True)


def _aside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}{_UNFINISHED}")


class FileLock:
    """An exclusive `flock` on a file or a directory. It ends with the process, however that ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.supported = True
        self._descriptor: int | None = None

    def acquire(self, patience: float) -> bool:
        """False if another process still holds it after `patience` seconds."""
        flags = os.O_RDONLY if self.path.is_dir() else os.O_RDWR | os.O_CREAT
        self._descriptor = os.open(self.path, flags, 0o666)
        _held.add(self)
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self.release()
                    return False
                time.sleep(0.02)
                continue
            except OSError:
                self.supported = False
            return True

    @contextlib.contextmanager
    def held(self, patience: float) -> Iterator[bool]:
        """Gives what `acquire` returns."""
        try:
            yield self.acquire(patience)
        finally:
            self.release()

    def is_replaced_by(self, path: Path) -> bool:
        """Whether `path` is another lock than this one, which must be held."""
        assert self._descriptor is not None
        try:
            return not os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def move_to(self, path: Path) -> None:
        """Take a lock that nobody else knows of yet, in place of this one."""
        assert self._descriptor is not None
        old, self.path = self._descriptor, path
        self.acquire(1.0)
        os.close(old)

    def release(self) -> None:
        _held.discard(self)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def is_locked(path: Path) -> bool | None:
    """None where that cannot be told."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def _release_in_child() -> None:
    # A loader worker that outlives a killed trainer must not keep the folder locked.
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
