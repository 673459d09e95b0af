"""The lock that keeps two processes from training in one folder."""

import fcntl
import os
import time
from pathlib import Path

_held: set["FileLock"] = set()


class FileLock:
    """An exclusive `flock` on a file or a directory. It ends with the process, however that ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.supported = True
        self._descriptor: int | None = None

    def acquire(self, patience: float) -> bool:
        """False if another process still holds it after `patience` seconds."""
        self._descriptor = os.open(
            self.path, os.O_RDONLY if self.path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666
        )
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

    def is_replaced_by(self, path: Path) -> bool:
        """Whether `path` is another lock than this one, which must be held."""
        assert self._descriptor is not None
        try:
            return not os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def move_to(self, path: Path) -> None:
        """Take a lock that nobody else knows of yet, in place of this one."""
        other = FileLock(path)
        other.acquire(1.0)
        self.path, self._descriptor, other._descriptor = path, other._descriptor, self._descriptor
        other.release()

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
