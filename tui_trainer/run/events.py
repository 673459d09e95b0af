"""Everything a run has to say. Each event is one line of the journal and holds plain data only.

Fields may be added with a default, and so may events: a reader passes over a type that it does not know.
Anything else that changes these classes needs a new `FORMAT`.
"""

from typing import Any, Literal

from msgspec import Struct

from tui_trainer.run.commands import ACTIONS, Action

State = Literal[
    "starting",
    "running",
    "paused",
    "finished",
    "interrupted",
    "diverged",
    "failed",
    "lost",
    "active",  # this and the next are of TensorBoard's folders: written to lately, or not
    "idle",
]
EndedBy = Literal[
    "limit",  # of steps or epochs
    "target",  # this and the next two are keys of `stop`
    "patience",
    "min_lr",
    "stop",  # the command
    "quit",
    "quit_after_minutes",
    "stall",
    "signal",
    "replay",  # which has come as far as its unfinished run did
    "divergence",
    "error",
    "lost",
]
Mode = Literal["min", "max"]
Level = Literal["info", "warning", "error"]
SkipCause = Literal["loss", "gradient", "norm", "overflow"]
SegmentCause = Literal["start", "resume", "rewind", "rollback", "fork"]

LIVE_STATES: frozenset[State] = frozenset({"starting", "running", "paused"})


class Event(Struct, kw_only=True, tag_field="type", tag=str.lower):
    """The recorder fills in these four fields."""

    seq: int = 0  # rises by event, across all launches
    time: float = 0.0  # by the training host's clock
    segment: int = 0
    step: int = 0  # steps completed


class Launched(Event):
    """A process took over the run."""

    format: int
    launch: str
    config: dict[str, Any]  # by dotted key, without values from the environment
    config_text: str
    command: list[str]
    host: str
    pid: int
    versions: dict[str, str]
    git: str | None = None
    watched: bool = False  # whether a script's own loop trains


class Segment(Event):
    """Training goes on from `step`. Of the parent segment, events up to `inherited` still count."""

    cause: SegmentCause
    parent: int | None
    inherited: int
    epoch: int  # epochs completed


class Plan(Event):
    """What the run is working towards. Sent again when a limit changes."""

    total_steps: int | None
    total_epochs: int | None
    steps_per_epoch: int | None
    monitor: str
    modes: dict[str, Mode]  # which way is better, by the last part of a name: `loss`, `accuracy`
    device: str
    precision: str
    has_best: bool = True  # False until the monitor has a score, so also after `monitor` has changed
    actions: tuple[Action, ...] = ACTIONS  # those that this launch offers


class StateChanged(Event):
    state: State
    reason: str = ""
    exit_code: int | None = None  # set when the launch is over
    ended_by: EndedBy | None = None


class Scalars(Event):
    """A column per name, with rows from `first_step` to `step`, which lie in one epoch."""

    first_step: int
    epoch: int  # the epoch that these steps belong to, from 1
    samples: int
    started: float  # seconds of training along this line before the first step
    ended: float
    columns: dict[str, list[float | None]]  # None where a row lacks the name
    steps: list[int] | None = None  # of the rows, unless each step since the block before has one
    tokens: float = 0  # if the loss counts them


class Withdrawn(Event):
    """The name's values so far no longer count. TensorBoard's files can cause it; no journal has it."""

    name: str


class Evaluated(Event):
    epoch: int  # the epoch that `step` belongs to
    seconds: float  # of training along this line
    cause: Literal["schedule", "start", "request", "quick", "end", "test", "callback"]
    values: dict[str, float]


class NewBest(Event):
    epoch: int
    name: str
    value: float


class Scored(Event):
    """An evaluation's row, in a run that evaluates every N steps. Training's means are since the last one."""

    epoch: int
    values: dict[str, float]
    seconds: float  # of training along this line
    best: bool
    samples_per_second: float | None
    tokens_per_second: float | None


class EpochEnded(Event):
    """A row of the epoch table: the rate, the epoch's training means and its last evaluation."""

    epoch: int
    values: dict[str, float]
    seconds: float  # of training along this line
    complete: bool = True  # False for the last row of a run that ended mid-epoch


class Skipped(Event):
    """The update of this step was left out. `overflow` is fp16 finding its loss scale."""

    cause: SkipCause
    in_a_row: int
    turn: str | None = None  # the turns before it were applied


class NonFinite(Event):
    """So were `count` of a watched script's steps, up to this one. We skip none of them."""

    cause: Literal["loss", "gradient"]
    count: int
    in_a_row: int


class Spike(Event):
    loss: float
    typical: float
    turn: str | None = None


class Diagnosed(Event):
    """Where a non-finite value first appeared."""

    place: Literal["input", "weights", "module", "loss", "gradient", "unknown"]
    name: str  # of the module or parameter, or the path inside the batch
    samples: list[int]  # indexes into the training set
    text: str
    file: str | None = None  # the saved batch, relative to the run folder


class SteeredRate(Struct, frozen=True):
    """One turn's. `Steered` has the same fields for the first, or for a run without turns."""

    factors: list[float]
    in_scheduler: float
    configured_lr: float | None
    next_lr: float | None = None


class Split(Struct, frozen=True):
    """From this step on, batches are cut into this many pieces: all of them, or those of evaluations."""

    step: int
    pieces: int
    training: bool = True


class Steered(Event):
    """All that has been changed by hand or by a rollback. The newest one holds, on whichever line."""

    factors: list[float]  # the manual factor on the rate is the last; the others are there to undo to
    settings: dict[str, Any]  # by dotted key, on top of the launch's config
    rollbacks: int
    rolled_back_to: int | None
    epoch: int  # epochs completed
    settled: bool  # False while the evaluation of this step was still to come
    rolled_back_from: int | None = None
    in_scheduler: float = 1.0  # the part of `optimizer.lr`'s change that the scheduler's own rates have made
    configured_lr: float | None = None  # `optimizer.lr`, which a flat config hides if a variable gave it
    turns: dict[str, SteeredRate] = {}
    splits: list[Split] = []


class Answered(Event):
    """The outcome of a command."""

    id: str
    command: str  # as `ctl` spells it
    source: str
    ok: bool
    text: str


class CheckpointInfo(Struct, frozen=True):
    step: int
    epoch: int  # epochs completed
    time: float
    size: int  # bytes
    healthy: bool
    pinned: bool
    best_step: int | None  # the best checkpoint at the time, which lives as long as this one
    value: float | None = None  # of the monitor, if it was evaluated at this step
    segment: int = 0
    seq: int = 0  # the last event that it includes
    seconds: float = 0.0  # of training along this line
    file: str | None = None  # of a watched script: its name among the checkpoints, or its whole path


class Checkpoints(Event):
    """A change to the checkpoints on disk. `saved` replaces entries of the same step."""

    saved: list[CheckpointInfo]
    removed: list[int]
    best_step: int | None


class Message(Event):
    text: str
    level: Level = "info"


class Alert(Event):
    """A standing warning. It holds until the same key comes with no text, or the launch ends."""

    key: str
    text: str | None


class Stack(Struct, frozen=True):
    who: str  # such as "rank 1" or "loader worker 0"
    line: str | None  # the innermost frame in the user's own code
    frames: list[str]  # each as "PATH:LINE in FUNCTION", the outermost first


class Stacks(Event):
    """Where the processes are in a stall, or were when they died. With none, a stall has ended."""

    stacks: list[Stack]
    stalled: bool = False


class ModuleInfo(Struct, frozen=True):
    name: str  # dotted; empty for the model itself
    kind: str
    trainable: int  # parameters, its children's included
    frozen: int


class ModelSummary(Event):
    modules: list[ModuleInfo]


class LayerReading(Struct, frozen=True, omit_defaults=True):
    name: str
    weight_norm: float | None = None
    grad_norm: float | None = None
    update_ratio: float | None = None  # the norm of the update over the norm of the weights
    activation_mean: float | None = None
    activation_std: float | None = None
    zero_share: float | None = None  # of the activations
    flag: Literal["dead", "exploding"] | None = None


class LayerStats(Event):
    layers: list[LayerReading]


class Confusion(Event):
    name: str
    counts: list[list[int]]  # a row per true class, a column per predicted class


class Image(Event):
    name: str
    file: str  # the PNG at full size, relative to the run folder
    width: int  # of the preview
    height: int
    preview: bytes  # RGB rows, compressed with zlib


class Sample(Event):
    """Generated text. It replaces an earlier one of the same name and step."""

    name: str
    text: str
    given: int = 0  # how many of its first characters are the prompt


class GpuReading(Struct, frozen=True):
    index: int
    name: str
    in_use: bool  # by this run
    percent: float | None
    memory_used: int | None
    memory_total: int | None
    celsius: float | None
    watts: float | None
    watts_limit: float | None
    memory_peak: int | None = None  # the most that this run's tensors have taken


class System(Event):
    """Readings from the training host, sizes in bytes. None is a reading that could not be taken."""

    cpu_percent: float | None
    cpu_count: int | None
    memory_used: int | None
    memory_total: int | None
    process_memory: int | None
    disk_free: int | None
    disk_total: int | None
    gpus: list[GpuReading]
    process_peak: int | None = None  # the most that it has been in this launch
    memory_limit: int | None = None  # what the run may take: the host's, or less in a container or a job


class RankReading(Struct, frozen=True):
    rank: int
    host: str
    samples_per_second: float | None
    memory: int | None
    gpu_memory: int | None


class Ranks(Event):
    ranks: list[RankReading]


class Histograms(Event):
    """Of weights and gradients by name: the edges of the buckets, and the counts between them."""

    edges: dict[str, list[float]]
    counts: dict[str, list[int]]


class Timing(Event):
    """Where the seconds since the last such event went."""

    data: float
    compute: float
    evaluation: float
    saving: float
    steps: int = 0  # older runs have none of these
    forward: float = 0.0  # this and the next five are parts of `compute`
    backward: float = 0.0
    update: float = 0.0
    ranks: float = 0.0  # waiting for the others
    callbacks: dict[str, float] = {}
    restarts: dict[str, float] = {}  # of the loader's workers, by the callbacks that caused them
    late_rank: int | None = None  # the one that explains most of `ranks`, and the phase that it is slower in
    late_in: str = ""


class Operation(Struct, frozen=True):
    name: str
    calls: int
    seconds: float  # without the operations that it calls


class Profiled(Event):
    """The costliest operations of some steps, the last of which is `step`."""

    id: str  # of the command
    steps: int
    on: str  # whose time it is: `CPU` or `device`
    seconds: float  # of all operations
    operations: list[Operation]
    file: str | None = None  # the trace, relative to the run folder
