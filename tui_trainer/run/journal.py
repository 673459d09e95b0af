"""Writing and reading `events.jsonl`, and which of its events still count.

The journal only grows. Each launch and each rewind opens a segment, which says how much of its parent it
keeps. What the newest segment keeps, back to the start, is the surviving line; the rest was undone.
"""

import contextlib
import math
import operator
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import msgspec

from tui_trainer.errors import Refusal
from tui_trainer.run import strict_json
from tui_trainer.run.events import Event, Launched, Segment
from tui_trainer.run.files import AppendOnlyFile
from tui_trainer.run.folder import RunFolder, decode_versioned

E = TypeVar("E", bound=Event)

Point = tuple[int | None, float]  # a segment, and the last of its events that counts

if TYPE_CHECKING:
    AnyEvent = Event
else:
    AnyEvent = reduce(operator.or_, Event.__subclasses__())  # which msgspec tells apart by their tags

_DECODER = msgspec.json.Decoder(AnyEvent, strict=False)
_CHUNK_BYTES = 1 << 20
_LINE_START = b'{"type":"'


def open_journal(folder: RunFolder) -> AppendOnlyFile:
    """Open for appending, without the half-written last line that a crash may have left."""
    with folder.journal.open("a+b") as file:
        file.seek(0)
        last_line = b"".join(deque(file, maxlen=1))
        if not last_line.endswith(b"\n"):
            file.truncate(file.tell() - len(last_line))
    return folder.appending(folder.journal)


def require_readable(folder: RunFolder) -> None:
    """Refuses a run of a newer format, or one whose journal is no journal. It reads one line of that."""
    folder.read_identity()
    JournalReader(folder.journal).read(max_bytes=1)


def last_event(path: Path) -> Event | None:
    """The newest event that can be read. Refuses a file that is no journal, or one of a newer format."""
    launches = JournalReader(path, [Launched])
    list(launches)  # checks their formats, and finds the end
    for start in reversed(range(0, launches.offset, _CHUNK_BYTES)):
        if events := list(JournalReader(path, offset=start)):  # half a line is passed over as a damaged one
            return events[-1]
    return None


def encode_events(events: Iterable[Event]) -> bytes:
    return b"".join(strict_json.encode(event) + b"\n" for event in events)


class JournalReader:
    """Follows a journal that may still be growing, on this host or another."""

    def __init__(
        self, source: Path | RunFolder, kinds: Iterable[type[Event]] | None = None, offset: int = 0
    ) -> None:
        """With `kinds`, other lines are passed over unparsed, which is many times faster."""
        self._source = source
        self.offset = offset
        self._prefixes = None if kinds is None else tuple(_prefix(kind) for kind in kinds)

    @property
    def path(self) -> Path:
        return self._source.journal if isinstance(self._source, RunFolder) else self._source

    def read(self, max_bytes: int = _CHUNK_BYTES) -> list[Event]:
        """The next whole lines, about `max_bytes` of them. Empty once it has caught up."""
        events: list[Event] = []
        while not events and (lines := self._next_lines(max_bytes)):
            for line in lines:
                if (event := self._decode(line)) is not None:
                    events.append(event)
                self.offset += len(line)
        return events

    def __iter__(self) -> Iterator[Event]:
        while events := self.read():
            yield from events

    def _next_lines(self, max_bytes: int) -> list[bytes]:
        # Opening anew each time is what makes NFS show another host's writes.
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                lines = file.readlines(max_bytes)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise Refusal(f"cannot read {self.path}: {error.strerror}") from None
        # One that was emptied under its writer begins with any event.
        if lines and self.offset == 0 and not _LINE_START.startswith(lines[0][: len(_LINE_START)]):
            raise Refusal(f"{self.path} is not a tui-trainer journal")
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        return lines

    def _decode(self, line: bytes) -> Event | None:
        try:
            if line.startswith(_LAUNCHED):
                decode_versioned(line, Launched, self.path)
            is_wanted = self._prefixes is None or line.startswith(self._prefixes)
            return _DECODER.decode(line) if is_wanted else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None  # a damaged line costs only itself


class CheckedReader(JournalReader):
    """Keeps the CRC-32 of the journal's bytes up to its offset."""

    def __init__(self, folder: RunFolder, offset: int = 0, checksum: int = 0) -> None:
        super().__init__(folder, offset=offset)
        self.checksum = checksum

    def _decode(self, line: bytes) -> Event | None:
        event = super()._decode(line)
        self.checksum = zlib.crc32(line, self.checksum)
        return event


def checksum_of(folder: RunFolder, size: int) -> int | None:
    """Of the journal's first bytes, or None if it has fewer. Other threads run meanwhile."""
    checksum = 0
    with contextlib.suppress(OSError), folder.journal.open("rb", buffering=0) as file:
        while size and (data := file.read(min(size, _CHUNK_BYTES))):
            checksum, size = zlib.crc32(data, checksum), size - len(data)
    return None if size else checksum


def read_events(path: Path, kind: type[E]) -> list[E]:
    """All events of one kind, on every line of the run's history."""
    return [event for event in JournalReader(path, [kind]) if isinstance(event, kind)]


def _prefix(kind: type[Event]) -> bytes:
    return f'{{"type":"{kind.__struct_config__.tag}"'.encode()


_LAUNCHED = _prefix(Launched)


class Lineage:
    """The tree of segments, and the line back to the start from the newest one, or from `below`."""

    def __init__(self, segments: Iterable[Segment] = (), below: Point | None = None) -> None:
        self.segments = {segment.segment: segment for segment in segments}
        self._cuts = self._trace(below)

    def add(self, segment: Segment) -> None:
        self.segments[segment.segment] = segment
        self._cuts = self._trace(None)

    def survives(self, segment: int, seq: int) -> bool:
        # A journal that was emptied under its writer has lost the start of its only segment.
        return seq <= self._cuts.get(segment, -1 if len(self._cuts) > 1 or self.segments else math.inf)

    def _trace(self, below: Point | None) -> dict[int, float]:
        cuts: dict[int, float] = {0: math.inf}  # what is said before the first segment belongs to all
        number, cut = below or (max(self.segments, default=None), math.inf)
        while number is not None and number not in cuts:
            cuts[number] = cut
            segment = self.segments.get(number)
            number, cut = (segment.parent, segment.inherited) if segment else (None, 0)
        return cuts


def surviving_events(journal: Path, kinds: Collection[type[E]], below: Point | None = None) -> Iterator[E]:
    """The events of the surviving line in order, or of the line that ends at `below`."""
    lineage = Lineage(read_events(journal, Segment), below)
    events = JournalReader(journal, kinds)
    return (cast(E, event) for event in events if lineage.survives(event.segment, event.seq))
