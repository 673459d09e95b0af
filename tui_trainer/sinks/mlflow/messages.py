"""What the trainer and its uploading process say to each other."""

from typing import Literal, NamedTuple

from tui_trainer.run.folder import RunFolder
from tui_trainer.sinks.about import About


class Order(NamedTuple):
    """The first message to the uploader. The second and last is the state in which the run ended."""

    folder: RunFolder
    about: About
    uri: str | None
    experiment: str | None


class Report(NamedTuple):
    kind: Literal["ready", "working", "failing", "done"]
    cause: str = ""
