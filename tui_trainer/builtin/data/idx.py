"""Reads IDX files of unsigned bytes, the format of MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tui_trainer.errors import Refusal

GZIP_MAGIC = b"\x1f\x8b"
UNSIGNED_BYTES = b"\x00\x00\x08"
REMEDY = "Replace it, or delete it to have it downloaded."


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """The read-only array in a file, gzipped or plain whatever its name says."""
    content = _content(path)
    header_size = 4 + 4 * dimensions
    if len(content) < header_size or content[:4] != UNSIGNED_BYTES + bytes([dimensions]):
        raise Refusal(f"{path} is not an IDX file of bytes in {dimensions} dimension(s). {REMEDY}")
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    promised, held = math.prod(shape), len(content) - header_size
    if held != promised:
        fault = "truncated" if held < promised else "corrupt"
        raise Refusal(f"{path} is {fault}: its header gives {promised:,} values, it holds {held:,}. {REMEDY}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def _content(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content.startswith(GZIP_MAGIC) else content
    except EOFError:
        raise Refusal(f"{path} is truncated. {REMEDY}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise Refusal(f"{path} is corrupt ({error}). {REMEDY}") from None
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
