"""MNIST and Fashion-MNIST, from IDX files that are found on this machine or downloaded."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from platformdirs import user_cache_path
from torch.utils.data import TensorDataset

from tui_trainer.builtin.arguments import one_of, require
from tui_trainer.builtin.data.download import download
from tui_trainer.errors import Refusal

GZIP_MAGIC = b"\x1f\x8b"
UNSIGNED_BYTES = b"\x00\x00\x08"
REMEDY = "Replace it, or delete it to have it downloaded."
FILE_NAMES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}


class IdxImages(TensorDataset):
    """Labelled grey images from `root`, else a system package, else a download from `mirror`."""

    num_classes = 10
    folder_name: ClassVar[str]
    mirrors: ClassVar[tuple[str, ...]]
    checksums: ClassVar[dict[str, str]]
    system_folders: ClassVar[tuple[Path, ...]] = ()

    def __init__(
        self, split: str = "train", root: str | os.PathLike[str] | None = None, mirror: str | None = None
    ) -> None:
        self.split = one_of("split", split, *FILE_NAMES)
        require("root", root, isinstance(root, str | os.PathLike | None), "a folder's path")
        is_address = mirror is None or str(mirror).startswith(("http://", "https://"))
        require("mirror", mirror, is_address, "an http:// or https:// address")
        try:
            image_file, label_file = self._locate(root, mirror)
            images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
        except OSError as error:
            raise Refusal(f"Cannot read {error.filename}: {error.strerror}.") from None
        if len(images) != len(labels):
            raise Refusal(
                f"{image_file} holds {len(images):,} images, but {label_file} {len(labels):,} labels."
            )
        if (highest := labels.max(initial=0)) >= self.num_classes:
            classes = f"{self.folder_name} has {self.num_classes} classes"
            raise Refusal(f"{label_file} holds the label {highest}, but {classes}.")
        pixels = torch.from_numpy(images.astype(np.float32)).div_(255)
        super().__init__(pixels.unsqueeze(1), torch.from_numpy(labels.astype(np.int64)))

    def _locate(self, root: str | os.PathLike[str] | None, mirror: str | None) -> list[Path]:
        base = user_cache_path("tui-trainer") if root is None else Path(root).expanduser()
        # The two sets have the same file names, so each downloads into a folder of its own.
        downloads, system = base / self.folder_name / "raw", self.system_folders
        folders = [*system, downloads] if root is None else [downloads, base, *system]
        names = FILE_NAMES[self.split]
        for folder in folders:
            found = [path for name in names if (path := _existing(folder / name))]
            if len(found) == len(names):
                return found
        for name in names:
            download(downloads / name, [mirror] if mirror else self.mirrors, self.checksums[name])
        return [downloads / name for name in names]


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """The read-only array in a file, gzipped or plain whatever its name says."""
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(GZIP_MAGIC) else content
    except EOFError:
        raise Refusal(f"{path} is truncated. {REMEDY}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise Refusal(f"{path} is corrupt ({error}). {REMEDY}") from None
    header_size = 4 + 4 * dimensions
    if len(content) < header_size or content[:4] != UNSIGNED_BYTES + bytes([dimensions]):
        raise Refusal(f"{path} is not an IDX file of bytes in {dimensions} dimension(s). {REMEDY}")
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    promised, held = math.prod(shape), len(content) - header_size
    if held != promised:
        fault = "truncated" if held < promised else "corrupt"
        raise Refusal(f"{path} is {fault}: its header gives {promised:,} values, it holds {held:,}. {REMEDY}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def _existing(gzipped: Path) -> Path | None:
    return next((path for path in (gzipped.with_suffix(""), gzipped) if path.is_file()), None)


class MNIST(IdxImages):
    """70,000 handwritten digits of 1x28x28, by LeCun, Cortes and Burges."""

    folder_name = "MNIST"
    mirrors = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    }


class FashionMNIST(IdxImages):
    """70,000 pictures of clothes of 1x28x28, by Zalando Research."""

    folder_name = "FashionMNIST"
    mirrors = (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    )
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    }
    system_folders = (Path("/usr/share/datasets/fashion-mnist"),)  # Debian's dataset-fashion-mnist
