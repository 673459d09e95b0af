"""From a path to its runs and their readers, be they ours or TensorBoard's."""

from pathlib import Path
from typing import TYPE_CHECKING

from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import FolderLink, FolderReader, Link, RunReader
from tui_trainer.run.read.tensorboard.folders import TensorBoardFolder, find_folders

if TYPE_CHECKING:
    from tui_trainer.run.read.tensorboard.reader import TensorBoardReader


def runs_at(path: Path) -> list[RunFolder]:
    """The run that a path means, and then any other TensorBoard runs below it, from the newest on."""
    try:
        return [RunFolder.existing(path)]
    except Refusal:
        if not (found := find_folders(path)):
            raise
    named = RunFolder(path.expanduser().absolute())
    return [one for one in found if one == named] or [*sorted(found, key=lambda one: -one.last_written())]


def tensorboard_reader(folder: RunFolder) -> "TensorBoardReader":
    from tui_trainer.run.read.tensorboard.reader import TensorBoardReader  # loads NumPy, and needs the extra

    return TensorBoardReader(TensorBoardFolder(folder.path))


def reader_of(folder: RunFolder) -> RunReader:
    return tensorboard_reader(folder) if folder.foreign else FolderReader(folder)


def link_to(folder: RunFolder, *, read_only: bool = False) -> Link:
    return tensorboard_reader(folder) if folder.foreign else FolderLink(folder, read_only=read_only)
