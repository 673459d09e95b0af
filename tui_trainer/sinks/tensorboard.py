"""TensorBoard's files, kept equal to the run's surviving line."""

import contextlib
import struct
import textwrap
import time
from itertools import pairwise
from typing import Any

import msgspec
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from tui_trainer.run.events import Evaluated, Event, Histograms, Image, Sample, Scalars, Segment
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, Lineage, read_events
from tui_trainer.run.read.history import values_by_step
from tui_trainer.run.text import printable
from tui_trainer.run.tfrecord import framed
from tui_trainer.sinks.base import RunInfo, Sink

_SHOWN = (Scalars, Evaluated, Image, Histograms, Sample)
_CURSOR = "written.json"
_FLUSH_BYTES = 1 << 20
_Value = dict[str, Any]  # the fields of a `Summary.Value`


class TensorBoard(Sink):
    """`written.json` names the last event in the files, so that a launch adds only what they lack."""

    def __init__(self, folder: RunFolder, info: RunInfo) -> None:
        self._folder, self._info = folder, info
        self._records = bytearray()
        self._cursor = (0, 0)  # segment and seq
        self._saved_cursor: tuple[int, int] | None = None
        self._step = -1
        self._of_step: dict[str, _Value] = {}

    def open(self) -> None:
        (directory := self._folder.tensorboard).mkdir(exist_ok=True)
        if earlier := list(directory.glob("events.out.tfevents.*")):
            self._folder.keep(*earlier)
            with contextlib.suppress(OSError, msgspec.DecodeError):
                self._cursor = msgspec.json.decode((directory / _CURSOR).read_bytes(), type=tuple[int, int])
        # TensorBoard reads files in the order of their names, which another host's clock must not upset.
        stamps = [path.name.split(".")[3] for path in earlier]
        stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
        self._file = self._folder.appending(directory / f"events.out.tfevents.{stamp:010d}.tui-trainer")
        self._write(wall_time=time.time(), file_version="brain.Event:2")

    def handle(self, event: Event) -> None:
        if isinstance(event, Segment):
            self._catch_up(event)
            self._add(event.step, event.time, {"config": _text(self._info.config_text)})
        elif isinstance(event, _SHOWN):
            self._show(event)
        else:
            return
        self._cursor = (event.segment, event.seq)

    def flush(self) -> None:
        records, self._records = bytes(self._records), bytearray()
        with contextlib.suppress(OSError):  # a full disk has its own alert, and the records wait in memory
            self._file.append(records)
            if self._cursor != self._saved_cursor:
                cursor = msgspec.json.encode(self._cursor)
                write_whole(self._folder.tensorboard / _CURSOR, cursor, durable=False)
                self._saved_cursor = self._cursor

    def close(self) -> None:
        self._file.close()

    def _catch_up(self, segment: Segment) -> None:
        """Purges from the first step at which the files may differ from the new line, and writes it again."""
        journal = self._folder.journal
        segments = read_events(journal, Segment)
        had, has = Lineage(segments, self._cursor), Lineage(segments, (segment.parent, segment.inherited))
        first = segment.step
        for event in JournalReader(journal, _SHOWN):
            place = (event.segment, event.seq)
            if event.seq > self._cursor[1] or had.survives(*place) != has.survives(*place):
                first = min(first, event.first_step if isinstance(event, Scalars) else event.step)
        self._purge(first)
        for event in JournalReader(journal, _SHOWN):
            if event.step >= first and has.survives(event.segment, event.seq):
                self._show(event, first)
            if len(self._records) > _FLUSH_BYTES:
                self.flush()

    def _show(self, event: Event, from_step: int = 0) -> None:
        if isinstance(event, Histograms):
            values = {name: _histogram(edges, event.counts[name]) for name, edges in event.edges.items()}
            self._add(event.step, event.time, values)
        elif isinstance(event, Sample):  # tagged as torch does it, so that it cannot meet a scalar's name
            self._add(event.step, event.time, {f"{event.name}/text_summary": _text(event.text)})
        elif isinstance(event, Image):
            with contextlib.suppress(OSError, struct.error):  # a fork has its parent's events, not files
                image = _image((self._folder.path / event.file).read_bytes())
                self._add(event.step, event.time, {event.name: image})
        for step, wall_time, numbers in values_by_step(event):
            if step >= from_step:
                self._add(step, wall_time, {name: {"simple_value": value} for name, value in numbers.items()})

    def _add(self, step: int, wall_time: float, values: dict[str, _Value]) -> None:
        """A name that comes again at one step replaces its earlier value."""
        if step != self._step:
            self._step, self._of_step = step, {}
        elif not self._of_step.keys().isdisjoint(values):
            values = self._of_step | values
            self._purge(step)
        self._of_step |= values
        summary = summary_pb2.Summary()
        for name, fields in values.items():
            summary.value.add(tag=name, **fields)
        self._write(wall_time=wall_time, step=step, summary=summary)

    def _purge(self, step: int) -> None:
        """Readers drop all that they have from this step on."""
        self._step, self._of_step = step, {}
        self._write(wall_time=time.time(), step=step, session_log={"status": event_pb2.SessionLog.START})

    def _write(self, **fields: Any) -> None:
        self._records += framed(event_pb2.Event(**fields).SerializeToString())


def _text(text: str) -> _Value:
    """Indented, since TensorBoard reads text as Markdown."""
    block = textwrap.indent(printable(text), "    ").encode()
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": types_pb2.DT_STRING, "string_val": [block], "tensor_shape": {}},
    }


def _image(png: bytes) -> _Value:
    width, height = struct.unpack(">II", png[16:24])
    return {"image": {"width": width, "height": height, "colorspace": 3, "encoded_image_string": png}}


def _histogram(edges: list[float], counts: list[int]) -> _Value:
    middles = [(low + high) / 2 for low, high in pairwise(edges)]
    weighted = [middle * count for middle, count in zip(middles, counts, strict=True)]
    return {
        "histo": {
            "min": edges[0],
            "max": edges[-1],
            "num": sum(counts),
            "sum": sum(weighted),
            "sum_squares": sum(part * middle for part, middle in zip(weighted, middles, strict=True)),
            "bucket_limit": edges[1:],
            "bucket": counts,
        }
    }
