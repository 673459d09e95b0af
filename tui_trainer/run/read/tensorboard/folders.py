"""Which folders of event files make up a run, and what their scalars are called in it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from tui_trainer.run.folder import RunFolder, is_event_file

_SPLITS = ("train", "validation", "val", "eval", "test")
_DEPTH = 4
_FIRST_BYTES = 4096


class TensorBoardFolder(RunFolder):
    """Its own event files, and those in the sub-folders that Keras and `add_scalars` make."""

    foreign = True

    def files(self) -> list[Path]:
        """Each folder's in the order of their names, in which TensorBoard reads them too."""
        parts = (part for part in _with_events(self.path) if self.path in (part, owner_of(part)))
        return [file for part in parts for file in _event_files(part)]

    def last_written(self) -> float:
        times = [0.0]
        for file in self.files():
            with contextlib.suppress(OSError):
                times.append(file.stat().st_mtime)
        return max(times)

    def name_of(self, part: Path, tag: str) -> str:
        place = part.relative_to(self.path).as_posix()
        return tag if place == "." else _added_scalar(place, tag) or f"{place}/{tag}"


def find_folders(directory: Path) -> list[TensorBoardFolder]:
    """The runs in or below a directory, apart from the copies inside runs of our own."""
    root = directory.expanduser().absolute()
    owners = {part: owner_of(part) for part in _with_events(root)}
    runs = {owner if owner.is_relative_to(root) else part for part, owner in owners.items()}
    return [TensorBoardFolder(path) for path in sorted(runs)]


def owner_of(part: Path) -> Path:
    """The run that a folder of event files belongs to, which mostly is that folder."""
    if part.name in _SPLITS and (_event_files(part.parent) or _event_files(part.parent / "train")):
        return part.parent
    tag = _first_tag(part)
    for parent in part.parents[:_DEPTH] if tag else ():
        if _added_scalar(part.relative_to(parent).as_posix(), tag) and _event_files(parent):
            return parent
    return part


def _added_scalar(place: str, tag: str) -> str | None:
    """`add_scalars("a/b", {"c": 1})` logs the tag `a/b` in the folder `a_b_c`, or tensorboardX in `a/b/c`."""
    is_added = place.startswith((f"{tag}/", f"{tag.replace('/', '_')}_"))
    return f"{tag}/{place[len(tag) + 1 :]}" if is_added else None


def _first_tag(part: Path) -> str:
    from tui_trainer.run.read.tensorboard.scalars import EventFile  # needs the extra

    with contextlib.suppress(OSError):
        points = (
            point for file in _event_files(part) for point in EventFile(file, set()).points(_FIRST_BYTES)
        )
        return next((tag for tag, *_ in points if tag), "")
    return ""


def _entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError:
        return []


def _event_files(directory: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(directory) if is_event_file(entry)]


def _with_events(directory: Path, depth: int = _DEPTH) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        if RunFolder(directory).holds_run():
            return
        entries = _entries(directory)
        if any(map(is_event_file, entries)):
            yield directory
        for entry in entries if depth else ():
            if not entry.name.startswith(".") and entry.is_dir():
                yield from _with_events(Path(entry), depth - 1)
