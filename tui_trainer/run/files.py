"""Files that appear whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_UNFINISHED = ".unfinished"


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, then take its place. A durable file also survives a power cut."""
    aside = _aside(path)
    try:
        with aside.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
    if durable:
        _sync_directory(path.parent)


def write_whole(path: Path, data: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(data)


def copy_whole(source: Path, path: Path) -> None:
    with source.open("rb") as original, replacing(path) as file:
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


def remove_unfinished(directory: Path) -> None:
    """Clear away what a killed process was in the middle of writing."""
    for leftover in directory.glob(f".*{_UNFINISHED}"):
        leftover.unlink(missing_ok=True)


def _aside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}{_UNFINISHED}")


def _sync_directory(directory: Path) -> None:
    # Some network file systems cannot sync a directory; the file itself is safe by now.
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
