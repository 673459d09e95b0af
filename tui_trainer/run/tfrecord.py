"""The frame around each event in TensorBoard's files: its length and itself, each with a checksum.

TensorBoard's own reader of it is many times slower, and gives up at a damaged one.
"""

import re
import struct
from pathlib import Path

try:
    from google_crc32c import value as crc32c
except ImportError:  # TensorBoard's own is pure Python, and takes longer than all the rest
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c  # type: ignore[no-redef]

_HEAD, _FOOT = struct.Struct("<QI"), struct.Struct("<I")
_LIKELY_START = re.compile(rb"(?=.{4}\0{4}.{4}\x09)", re.DOTALL)  # a length, its checksum, an event's time


def _checksum(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _FOOT.pack(_checksum(length)) + data + _FOOT.pack(_checksum(data))


class RecordReader:
    """Follows a file that may still be growing. A record that is not whole yet waits for its rest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.damaged = False  # whether something was passed over

    def read(self, max_bytes: int) -> list[bytes]:
        """The records in about `max_bytes`. It has caught up when `offset` stays where it was."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(max_bytes)
            if _is_head(data, 0):  # the first record is read whole, however long
                end = min(_HEAD.size + _HEAD.unpack_from(data)[0] + _FOOT.size, self.path.stat().st_size)
                data += file.read(max(end - len(data), 0))
        records, at = [], 0
        while (start := at + _HEAD.size) <= len(data):
            end = start + _HEAD.unpack_from(data, at)[0]
            if end + _FOOT.size > len(data):
                if _is_head(data, at):
                    break
            elif _checksum(record := data[start:end]) == _FOOT.unpack_from(data, end)[0]:
                records.append(record)
                at = end + _FOOT.size
                continue
            starts = (match.start() for match in _LIKELY_START.finditer(data, at + 1))
            following = next((one for one in starts if _is_head(data, one)), None)
            if following is None and (at or len(data) < max_bytes):
                break  # at the file's end, it may be a write that has not all arrived
            at, self.damaged = following or len(data) - _HEAD.size, True
        self.offset += at
        return records


def _is_head(data: bytes, at: int) -> bool:
    return at + _HEAD.size <= len(data) and _HEAD.unpack_from(data, at)[1] == _checksum(data[at : at + 8])
