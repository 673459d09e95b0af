"""`events.summary`: a history as it stood at some byte of the journal, from which a reader goes on.

It only saves time. One that is damaged, from another release or of other bytes than the journal's is ignored.
"""

import contextlib
import threading
import zlib
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import numpy as np

import tui_trainer
from tui_trainer.dashboard.data.facts import SavedFacts
from tui_trainer.dashboard.data.series import NO_BUCKETS, Series
from tui_trainer.run.events import Segment
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import checksum_of

_FLOAT = "<f8"


class Chunk(NamedTuple):
    """A stretch of the journal's bytes, and the steps that it holds."""

    start: int
    end: int
    first_step: int
    last_step: int
    last_seq: int


class SampleRound(NamedTuple):
    """The samples of one step, or one image. They stay in the journal until they are looked at."""

    step: int
    offset: int  # at or before the first
    place: tuple[int, int]  # the segment and seq of the first
    last_seq: int


class Summary(msgspec.Struct):
    offset: int
    checksum: int  # of the journal up to there
    facts: SavedFacts
    series: dict[str, Series]
    evaluated: set[str]
    abandoned: list[dict[str, Series]]
    marks: dict[str, Series]
    seconds: Series
    layers: dict[str, dict[str, Series]]
    rounds: list[SampleRound]
    images: dict[str, list[SampleRound]]
    last_step: int
    chunks: list[Chunk]
    segments: list[Segment]
    last_numbers: tuple[int, int]
    rate_factors: dict[str, float]


def write_summary(folder: RunFolder, summary: Summary) -> None:
    body = msgspec.msgpack.encode(summary, enc_hook=_encode_series)
    write_whole(folder.summary, _heading(body) + b"\n" + body, durable=False)
    folder.keep(folder.summary)


def read_summary(folder: RunFolder) -> Summary | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        heading, _, body = folder.summary.read_bytes().partition(b"\n")
        if heading == _heading(body):
            summary = msgspec.msgpack.decode(body, type=Summary, dec_hook=_decode_series)
            return summary if summary.offset <= folder.journal.stat().st_size else None
    return None


def compare_with_journal(folder: RunFolder, summary: Summary) -> Future[bool]:
    """Whether the journal still has the bytes that were summed up. That takes a second a gigabyte."""
    matches, size, checksum = Future[bool](), summary.offset, summary.checksum
    threading.Thread(
        target=lambda: matches.set_result(checksum_of(folder, size) == checksum), name="summary", daemon=True
    ).start()
    return matches


def _heading(body: bytes) -> bytes:
    return f"tui-trainer {tui_trainer.__version__} {zlib.crc32(body):08x}".encode()


def _encode_series(series: Series) -> tuple[bytes, int]:
    return series.buckets.astype(_FLOAT, copy=False).tobytes(), series.stride


def _decode_series(_: type, saved: Any) -> Series:
    buckets, stride = msgspec.convert(saved, tuple[bytes, int])
    return Series(np.frombuffer(buckets, _FLOAT).reshape(len(NO_BUCKETS), -1), stride)
