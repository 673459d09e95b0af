"""One checkpoint file."""

import errno
import stat
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import torch

from tui_trainer.errors import Refusal
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.files import copy_whole, replacing
from tui_trainer.run.folder import require_known_format

Checkpoint = dict[str, Any]


class Damaged(Refusal):
    """The file was cut short, or changed after it was written."""


def read_checkpoint(path: Path) -> Checkpoint:
    """Runs no code from the file. Raises `Refusal`."""
    content = read_tensors(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise Refusal(f"{path} is not a tui-trainer checkpoint. To start from bare weights, use WarmStart.")
    require_known_format(content["format"], path)
    if not content.keys() >= {"step", "model", "state", "info"}:
        raise Refusal(f"{path} is not a tui-trainer checkpoint: it has no training state")
    return content


def read_tensors(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            # Torch itself would load a flipped bit, and leaves a tensor that is marked as a folder unread.
            is_whole = archive.testzip() is None and not any(map(_passes_for_a_folder, archive.infolist()))
        if is_whole:
            return torch.load(path, map_location="cpu", weights_only=True)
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
    return msgspec.convert(checkpoint["info"] | {"size": path.stat().st_size}, CheckpointInfo)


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
    """How a checkpoint lies on the disk: here, as one file. The store reaches it through these alone."""

    write = staticmethod(write_tensors)
    read = staticmethod(read_checkpoint)
    copy = staticmethod(copy_whole)
    move = staticmethod(Path.rename)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
