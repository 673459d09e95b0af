"""Adapts a user's sink. It gets plain values alone, so that our events are free to change."""

import copy
from typing import Any

from tui_trainer.run.events import Event, Image, Sample, Segment, StateChanged
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.history import values_by_step
from tui_trainer.sinks.base import RunInfo, Sink

# Public, with their arguments. Each is optional.
METHODS = {
    "start": ("run",),
    "log": ("step", "values"),
    "log_image": ("step", "name", "path"),
    "log_sample": ("step", "name", "text"),
    "finish": ("state",),
}


class UserSink(Sink):
    def __init__(self, theirs: Any, folder: RunFolder, info: RunInfo) -> None:
        self._theirs, self._folder, self._info = theirs, folder, info

    def handle(self, event: Event) -> None:
        match event:
            case Segment():
                info = self._info
                run = {"id": info.id, "name": info.name, "run_dir": self._folder.path, "step": event.step}
                self._call("start", run | {"cause": event.cause, "config": copy.deepcopy(info.config)})
            case Image():
                self._call("log_image", event.step, event.name, self._folder.path / event.file)
            case Sample():
                self._call("log_sample", event.step, event.name, event.text)
            case StateChanged() if event.exit_code is not None:
                self._call("finish", event.state)
            case _:
                for step, _, values in values_by_step(event):
                    self._call("log", step, values)

    def _call(self, name: str, *arguments: Any) -> None:
        if (method := getattr(self._theirs, name, None)) is not None:
            method(*arguments)
