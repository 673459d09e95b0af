"""One checkpoint: its file and, if the model was sharded, the shards beside it."""

import contextlib
import errno
import shutil
import stat
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import torch

from tui_trainer.engine.checkpoints import pieces
from tui_trainer.errors import Refusal
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.files import copy_whole, replacing
from tui_trainer.run.folder import require_known_format

Checkpoint = dict[str, Any]

# Of a checkpoint that lacks weights: they lie in shards, or are frozen. A release that knows neither refuses
# it by this number, and still opens all other checkpoints and files, whose format has not changed.
PARTIAL_FORMAT = 2


class Damaged(Refusal):
    """The file was cut short, or changed after it was written."""


def read_checkpoint(path: Path) -> Checkpoint:
    """Runs no code from the file. Raises `Refusal`."""
    content = read_tensors(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise Refusal(f"{path} is not a tui-trainer checkpoint. To start from bare weights, use WarmStart.")
    return as_checkpoint(content, path)


def as_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    """From what `read_tensors` found there. Its shards are checked, and each is read when it is needed."""
    if content["format"] != PARTIAL_FORMAT:
        require_known_format(content["format"], path)
    if not content.keys() >= {"step", "model", "state", "info"}:
        raise Refusal(f"{path} is not a tui-trainer checkpoint: it has no training state")
    if "shards" not in content:
        return content
    files = pieces.find_files(path, content["shards"])
    for file in files:
        if not file.exists():
            raise Damaged(f"{path} is not whole: it needs {file.parent.name}/{file.name} beside it")
        read_tensors(file, mmap=True)
    return pieces.put_together(content, files)  # type: ignore[no-any-return]


def read_tensors(path: Path, *, mmap: bool = False) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            # Torch itself would load a flipped bit, and leaves a tensor that is marked as a folder unread.
            is_whole = archive.testzip() is None and not any(map(_passes_for_a_folder, archive.infolist()))
        if is_whole:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise
    except Exception as error:
        cause = "it is cut short" if isinstance(error, zipfile.BadZipFile) else "it cannot be loaded safely"
        raise Damaged(f"{path} is damaged or not a checkpoint: {cause}") from None
    raise Damaged(f"{path} is damaged: its checksum does not match")


def _passes_for_a_folder(entry: zipfile.ZipInfo) -> bool:
    return bool(entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY) and not entry.is_dir()


def info_of(checkpoint: Checkpoint, path: Path) -> CheckpointInfo:
    size = path.stat().st_size + sum(checkpoint.get("shards", {}).values())
    return msgspec.convert(checkpoint["info"] | {"size": size}, CheckpointInfo)


def write_tensors(path: Path, content: object, *, durable: bool = True) -> None:
    """Whole or not at all. Raises OSError."""
    torch.serialization.set_crc32_options(True)  # without checksums, the file would count as damaged
    with replacing(path, durable=durable) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # from closing the archive, which hides a "no space left" before it
            cause = error.__context__
            raise cause if isinstance(cause, OSError) else OSError(errno.EIO, str(error)) from None


class Storage:
    """How a checkpoint lies on the disk. The store reaches it through these alone.

    Shards are there before the file that names them, and go after it.
    """

    write = staticmethod(write_tensors)
    read = staticmethod(read_checkpoint)

    def copy(self, source: Path, path: Path) -> None:
        if names := torch.load(source, "cpu", weights_only=True, mmap=True).get("shards"):
            pieces.directory_of(path).mkdir(exist_ok=True)
            for file in pieces.find_files(source, names):
                copy_whole(file, pieces.directory_of(path) / file.name)
        copy_whole(source, path)

    def move(self, source: Path, path: Path) -> None:
        if pieces.directory_of(source).exists():
            shutil.rmtree(pieces.directory_of(path), ignore_errors=True)
            pieces.directory_of(source).rename(pieces.directory_of(path))
        source.rename(path)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        shutil.rmtree(pieces.directory_of(path), ignore_errors=True)

    def tidy(self, path: Path, checkpoint: Checkpoint) -> None:
        """Once it is there: removes the shards that it replaces, and those of saves that were cut short."""
        with contextlib.suppress(OSError):
            for directory in path.parent.glob("step-*.shards"):
                is_own = directory == pieces.directory_of(path)
                if not directory.with_suffix(".pt").exists() or (is_own and "shards" not in checkpoint):
                    shutil.rmtree(directory)
                elif is_own:
                    for file in directory.iterdir():
                        if file.name not in checkpoint["shards"]:
                            file.unlink()
