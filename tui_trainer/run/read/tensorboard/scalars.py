"""The scalars in one event file."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tui_trainer.errors import Refusal

try:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.types_pb2 import DT_FLOAT

    from tui_trainer.run.tfrecord import RecordReader
except ImportError:
    raise Refusal("reading TensorBoard's files needs: pip install 'tui-trainer[tensorboard]'") from None

Point = tuple[str | None, int, float, float]  # tag, step, value, time; without a tag, a restart at that step


class EventFile(RecordReader):
    def __init__(self, path: Path, scalar_tags: set[str]) -> None:
        """The files of a folder share `scalar_tags`: only a tag's first tensor has to say what it is."""
        super().__init__(path)
        self._scalar_tags = scalar_tags

    def points(self, max_bytes: int) -> Iterator[Point]:
        for record in self.read(max_bytes):
            try:
                event = Event.FromString(record)
                values = event.summary.value
                for value in values:
                    if value.HasField("simple_value"):
                        yield value.tag, event.step, value.simple_value, event.wall_time
                    elif value.HasField("tensor") and self._is_scalar(value):
                        yield value.tag, event.step, _number(value.tensor), event.wall_time
                if not values and event.session_log.status == SessionLog.START:
                    yield None, event.step, 0.0, event.wall_time
            except (DecodeError, ValueError, TypeError, KeyError):  # the last three: a tensor of no number
                self.damaged = True

    def _is_scalar(self, value: Any) -> bool:
        if value.tag not in self._scalar_tags and value.metadata.plugin_data.plugin_name == "scalars":
            self._scalar_tags.add(value.tag)
        return value.tag in self._scalar_tags


def _number(tensor: Any) -> float:
    if tensor.dtype == DT_FLOAT and len(content := tensor.tensor_content) == 4:  # as TensorFlow 2 writes it
        return float(struct.unpack("<f", content)[0])
    if len(tensor.float_val) == 1:
        return float(tensor.float_val[0])
    from tensorboard.util.tensor_util import make_ndarray  # slow to load, and to call

    return float(make_ndarray(tensor).item())
