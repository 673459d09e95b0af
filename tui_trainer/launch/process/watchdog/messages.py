"""What a rank and its watchdog tell each other, as lines of JSON. The watchdog's only news is a `Stall`."""

from msgspec import Struct

from tui_trainer.launch.process.terminal import Taken
from tui_trainer.run.events import State
from tui_trainer.run.stacks import Frames
from tui_trainer.run.vitals import Work

PULSE_SECONDS = 0.5


class Orders(Struct, kw_only=True):
    """The first line. It has secrets, so it is no command line."""

    launch: str
    rank: int
    pid: int
    engine: int  # the thread
    trace: int | None  # the descriptor that `faulthandler` writes to
    tripwire: int | None
    judges: bool
    after_seconds: float | None  # None for `auto`
    quits: bool
    urls: list[str]
    events: list[str]
    secrets: dict[str, str]  # with what stands for each


class Pulse(Struct, kw_only=True):
    folder: bytes = b""  # where it is now
    ranks: int = 1
    state: State = "starting"
    has_stepped: bool = False  # in this launch
    beats: int = 0
    work: Work = "other"
    frames: Frames = []  # of the engine's thread
    terminal: Taken | None = None
