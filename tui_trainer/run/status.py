"""The small snapshot of a run: what `status.json` holds, and how events change it."""

import time
from typing import Any

import msgspec
from msgspec import Struct, field

from tui_trainer.errors import Refusal
from tui_trainer.run import events, strict_json
from tui_trainer.run.commands import ACTIONS, Action
from tui_trainer.run.events import LIVE_STATES, Answered, Diagnosed, EndedBy, Event, NewBest, Stack, State
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import FORMAT, RunFolder, decode_versioned

STALL_ALERT = "stall"

_ANSWERS_KEPT = 64
_SPARE_ROOM = b" " * 2048  # so that a warning of a full disk still fits into the file
_FIRST_RELEASE: dict[str, EndedBy] = {
    "stopped by": "stop",
    "reached its target": "target",
    "(stop.patience)": "patience",
    "(stop.min_lr)": "min_lr",
    "received SIG": "signal",
    "quit_after_minutes": "quit_after_minutes",
    "the replay": "replay",
}

# These describe the line of training, and are undone with it. All others describe the run.
LINE_EVENTS = (events.Scalars, events.Evaluated, events.NewBest, events.EpochEnded, events.Skipped)


class Skips(Struct):
    loss: int = 0
    gradient: int = 0
    norm: int = 0
    overflow: int = 0
    in_a_row: int = 0
    last_step: int | None = None


class Members(Struct, frozen=True):
    kind: str  # what one is called, such as "fold"
    numbers: list[int]
    current: int | None  # the one that the step, the rate and the metrics are of


class Status(Struct, kw_only=True):
    format: int = FORMAT
    name: str = ""
    state: State = "starting"
    reason: str = ""
    activity: str = ""  # what a live run is busy with, when that is not training
    exit_code: int | None = None
    ended_by: EndedBy | None = None
    actions: tuple[Action, ...] = ACTIONS  # those that it offers now
    watched: bool = False  # whether a script's own loop trains
    stalled: bool = False
    stacks: list[Stack] = []  # where its processes are in a stall, or were when they died

    step: int = 0
    epoch: int = 0
    lr: float | None = None  # of the next step
    metrics: dict[str, float] = {}
    best: NewBest | None = None
    skipped_steps: int = 0
    skips: Skips = field(default_factory=Skips)
    diagnosis: Diagnosed | None = None

    members: Members | None = None  # of a group of runs
    folds: list[int] = []  # these two repeat a cross-validation's `members`, under their released names
    fold: int | None = None

    total_steps: int | None = None
    total_epochs: int | None = None
    steps_per_epoch: int | None = None
    monitor: str | None = None
    device: str | None = None
    precision: str | None = None

    seconds: float = 0.0  # of training along the surviving line
    seconds_left: float | None = None
    steps_per_second: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None  # if the loss counts tokens

    lr_factor: float = 1.0
    turns: dict[str, float] = {}  # in their order, each with its own `lr_factor`
    turn_rates: dict[str, float | None] = {}  # as each one's last step had it, or as it was steered since
    settings: dict[str, Any] = {}
    rollbacks: int = 0
    checkpoint_step: int | None = None
    checkpoint_time: float | None = None
    alerts: dict[str, str] = {}
    answers: list[Answered] = []
    missing_steps: list[tuple[int, int]] = []  # each stretch that the journal had lost when it was last read
    journal_bytes: int | None = None  # a shorter journal has lost more

    launch: str = ""
    host: str = ""
    pid: int | None = None
    locked: bool = True  # False where the file system has no locks
    heartbeat: int = 0
    updated: float = 0.0  # by the training host's clock

    def __post_init__(self) -> None:
        if self.folds and self.members is None:
            self.members = Members("fold", self.folds, self.fold)
        if not self.live:
            self.actions, self.stalled = (), False
            self.alerts.pop(STALL_ALERT, None)
            self.ended_by = self.ended_by or _ended_by_in_words(self.state, self.reason)

    @property
    def live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def shown_state(self) -> str:
        return "stalled" if self.stalled else self.state

    @property
    def member(self) -> str | None:
        """The member of a group whose figures these are, such as "fold 2"."""
        members = self.members
        return f"{members.kind} {members.current}" if members and members.current else None

    @property
    def of_sweep(self) -> bool:
        return self.members is not None and self.members.kind == "trial"

    def forget_pace(self) -> None:
        self.seconds_left = self.steps_per_second = self.samples_per_second = self.tokens_per_second = None

    def show_members(self, members: Members) -> None:
        self.members = members
        if members.kind == "fold":
            self.folds, self.fold = members.numbers, members.current

    def apply(self, event: Event) -> None:
        match event:
            case events.Scalars():
                self.step, self.seconds = event.step, event.ended
                for name, column in event.columns.items():
                    self.metrics[name] = next(value for value in reversed(column) if value is not None)
                for turn in self.turn_rates:
                    if (name := f"lr/{turn}") in event.columns:
                        self.turn_rates[turn] = self.metrics[name]
                if event.step != self.skips.last_step:
                    self.skips.in_a_row = 0
            case events.Evaluated():
                self.metrics.update(event.values)
                self.seconds = event.seconds
            case events.NewBest():
                self.best = event
            case events.EpochEnded() if event.complete:
                self.epoch = event.epoch
            case events.Skipped():
                self.skipped_steps += 1
                setattr(self.skips, event.cause, getattr(self.skips, event.cause) + 1)
                self.skips.in_a_row, self.skips.last_step = event.in_a_row, event.step
            case events.NonFinite():
                setattr(self.skips, event.cause, getattr(self.skips, event.cause) + event.count)
                self.skips.in_a_row, self.skips.last_step = event.in_a_row, event.step
            case events.Diagnosed():
                self.diagnosis = event
            case events.Launched():
                self.launch, self.host, self.pid = event.launch, event.host, event.pid
                self.alerts, self.answers, self.actions = {}, [], ACTIONS
                self.watched, self.stalled, self.stacks = event.watched, False, []
            case events.Segment():
                self.step, self.epoch = event.step, event.epoch
            case events.Plan():
                self.total_steps, self.total_epochs = event.total_steps, event.total_epochs
                self.steps_per_epoch, self.monitor = event.steps_per_epoch, event.monitor
                self.device, self.precision, self.actions = event.device, event.precision, event.actions
                self.best = self.best if event.has_best else None
            case events.StateChanged():
                self.state, self.reason, self.exit_code = event.state, event.reason, event.exit_code
                self.ended_by = event.ended_by
                self.__post_init__()
            case events.Stacks():
                self.stalled, self.stacks = event.stalled and self.live, event.stacks
            case events.Steered():
                self.lr_factor, self.settings = event.factors[-1], event.settings
                self.rollbacks = event.rollbacks
                self.turns = {name: turn.factors[-1] for name, turn in event.turns.items()}
                self.turn_rates = {name: turn.next_lr for name, turn in event.turns.items()}
            case events.Answered():
                self.answers = [*self.answers[1 - _ANSWERS_KEPT :], event]
            case events.Checkpoints() if event.saved:
                newest = max(event.saved, key=lambda info: info.step)
                if self.checkpoint_step is None or newest.step >= min(self.checkpoint_step, self.step):
                    self.checkpoint_step, self.checkpoint_time = newest.step, newest.time
            case events.Alert(text=None):
                self.alerts.pop(event.key, None)
            case events.Alert(text=str(text)):
                self.alerts[event.key] = text

    def take_line(self, line: "Status") -> None:
        """Replace all that follows from the `LINE_EVENTS`."""
        self.metrics, self.best, self.seconds = line.metrics, line.best, line.seconds
        self.skips, self.skipped_steps = line.skips, line.skipped_steps
        self.missing_steps = line.missing_steps
        self.checkpoint_step = self.checkpoint_time = None


def _ended_by_in_words(state: State, reason: str) -> EndedBy | None:
    """For runs of the first release, which recorded only a sentence."""
    if state in ("finished", "interrupted"):
        usual: EndedBy = "limit" if state == "finished" else "quit"
        return next((cause for words, cause in _FIRST_RELEASE.items() if words in reason), usual)
    causes: dict[State, EndedBy] = {"diverged": "divergence", "failed": "error", "lost": "lost"}
    return causes.get(state)


def write_status(folder: RunFolder, status: Status) -> None:
    data = strict_json.encode(status) + b"\n"
    try:
        write_whole(folder.status_file, data + _SPARE_ROOM, durable=False)
    except OSError:
        # A full disk has no room for a second copy, but the blocks of the first are still ours.
        with folder.status_file.open("r+b") as file:
            file.write(data.ljust(folder.status_file.stat().st_size))


def read_snapshot(folder: RunFolder) -> Status | None:
    """The snapshot as it was written, whether or not its writer still lives. None if it is unusable."""
    for _ in range(3):
        try:
            return decode_versioned(folder.status_file.read_bytes(), Status, folder.status_file)
        except FileNotFoundError:
            return None
        except PermissionError as error:
            raise Refusal(f"cannot read {folder.status_file}: {error.strerror}") from None
        except (OSError, UnicodeDecodeError, msgspec.DecodeError):
            time.sleep(0.02)  # replaced under our hands on NFS, or overwritten in place on a full disk
    return None
