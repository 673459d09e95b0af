"""Every key of a config, with its type, default and meaning."""

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator
from pydantic.fields import FieldInfo

from tui_trainer.config import values
from tui_trainer.config.values import AnyCase, BadEntry, Component, Count, Flag, Positive, Text, Whole


class Section(BaseModel):
    model_config = {"frozen": True, "extra": "forbid", "defer_build": True, "protected_namespaces": ()}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise BadEntry(key, "unknown key", known=list(cls.model_fields))
        return {} if value is None else value


def _about(description: str, default: Any = None) -> Any:
    return Field(default, description=description)


def _section(kind: type[Section], description: str) -> Any:
    return Field(default_factory=kind, description=description)


def _shorthand(key: str, accepted: Any) -> BeforeValidator:
    """Lets a mapping be written as the value of its main key."""
    return BeforeValidator(
        lambda value: value if isinstance(value, dict | Section | None) else {key: value}, accepted
    )


def _switch(section: type[Section]) -> BeforeValidator:
    """Lets a section be turned on by `true`."""

    def read(value: Any) -> Any:
        return value if isinstance(value, dict | Section | None) else {} if values.flag(value) else None

    return BeforeValidator(read, section | bool | None)


def _auto_or(kind: Any) -> PlainValidator:
    def read(value: Any) -> Any:
        if values.read_number(value) is not None:
            return TypeAdapter(kind).validate_python(value)
        if str(value).strip().lower() != "auto":
            raise ValueError(f"must be a number or `auto`, not {values.describe(value)}")
        return "auto"

    return PlainValidator(read, json_schema_input_type=kind | Literal["auto"])


def _dataset_or_share(value: Any) -> Any:
    if (share := values.read_number(value)) is None:
        return values.component(value)
    if not 0 < share < 1:
        raise ValueError(f"a share of data.train must be above 0 and below 1, not {share}")
    return share


class EvalSet(Section):
    dataset: Annotated[Any, BeforeValidator(_dataset_or_share), values.COMPONENT_SCHEMA] = Field(
        description="The data set, or under `data.val` a share of `data.train`."
    )
    batch_size: Count | None = _about("In place of `evaluation.batch_size`.")
    collate: Component | None = _about("In place of `data.collate`.")
    sampler: Component | None = _about("Picks the samples to evaluate.")
    max_batches: Count | None = _about("In place of `evaluation.max_batches`.")


def _eval_set(value: Any) -> EvalSet:
    is_full = isinstance(value, EvalSet) or (type(value) is dict and not values.is_spec(value))
    return EvalSet.model_validate(value if is_full else {"dataset": value})


def _eval_sets(value: Any) -> EvalSet | dict[str, EvalSet] | None:
    if type(value) is not dict or values.is_spec(value) or "dataset" in value:
        return None if value is None else _eval_set(value)
    if value.keys() & EvalSet.model_fields.keys():
        raise ValueError("needs a `dataset` beside its options, or a _target_")
    by_name = TypeAdapter(dict[str, Annotated[EvalSet, PlainValidator(_eval_set)]])
    return by_name.validate_python(values.named(value)) or None


_OneSet = Component | Annotated[float, Field(gt=0, lt=1)] | EvalSet
EvalSets = Annotated[
    EvalSet | dict[str, EvalSet] | None,
    PlainValidator(_eval_sets, json_schema_input_type=_OneSet | dict[str, _OneSet | None] | None),
]


class DataSettings(Section):
    train: Component = Field(description="The training set.")
    val: EvalSets = _about("A data set, a share of `train` such as 0.1, or a mapping of names to those.")
    test: EvalSets = _about("A data set, or a mapping of names to data sets. Scores `model.pt`, once.")
    batch_size: Count | None = _about("Samples a batch, per process; null when the set yields batches.", 64)
    shuffle: Flag = _about("Shuffle the training set. Evaluation never shuffles.", True)
    drop_last: Flag = _about("Leave out a short last batch in training.", False)
    workers: Whole = _about("Loader processes; 0 loads in the training process.", 0)
    collate: Component | None = _about("Makes a batch from a list of samples.")
    train_collate: Component | None = _about("In training, in place of `collate`. Mixup goes here.")
    sampler: Component | None = _about("Gives the order of the training samples.")
    batch_sampler: Component | None = _about("Gives the indices of each training batch.")
    split_seed: Whole | None = _about("Decides validation shares and folds. Null is `seed`.")
    on_device: Flag = _about("Keep a data set of tensors on the training device.", False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sampler is not None and self.batch_sampler is not None:
            raise BadEntry("batch_sampler", "cannot be used together with data.sampler")
        tests = self.test.values() if isinstance(self.test, dict) else [self.test]
        if any(test is not None and isinstance(test.dataset, float) for test in tests):
            raise BadEntry("test", "must be a data set: only data.val can be a share of data.train")
        return self


class TrainSettings(Section):
    epochs: Count | None = _about("The run's length in epochs; 10 when neither limit is given.")
    steps: Count | None = _about("The run's length in steps.")
    steps_per_epoch: Count | None = _about("Epochs of this many steps, cycling through the data.")
    accumulate: Count = _about("Batches whose gradients make one step.", 1)
    clip_norm: Positive | None = _about("Scale the gradients down to at most this norm.")
    clip_value: Positive | None = _about("Clamp each element of the gradients to plus or minus this.")
    warmup_steps: Whole = _about("Steps over which the rate rises linearly to its full value.", 0)
    schedule_after_warmup: Flag = _about("Start the scheduler when the warm-up ends.", False)
    scheduler_interval: Annotated[Literal["auto", "epoch", "step"], AnyCase] = _about(
        "`auto` is `step` for OneCycleLR, CyclicLR and runs limited by steps alone, else `epoch`.", "auto"
    )


class StopSettings(Section):
    patience: Count | None = _about("Stop after this many scheduled evaluations without a new best.")
    min_epochs: Whole = _about("Never stop early before this many epochs.", 0)
    min_lr: values.NonNegative | None = _about("Stop when the scheduler's own rate has fallen to this.")
    target: values.Number | None = _about("Stop when the monitored value reaches this.")
    wait_for: Text | None = _about("The name of a callback that must be done before `target` counts.")


class CheckpointSettings(Section):
    every_steps: Count | None = _about("Save every this many steps.")
    every_epochs: Count | None = _about("Save every this many epochs.", 1)
    every_minutes: Positive | None = _about("Save every this many minutes.", 10.0)
    keep: Count | None = _about("How many of the newest to keep; null keeps all.", 3)
    keep_every_epochs: Count | None = _about("Also keep one for every this many epochs.")
    keep_every_hours: Positive | None = _about("Also keep one for every this many hours.")
    trainable_only: Flag = _about("Leave out frozen parameters, which building the model brings back.", False)


class NanSettings(Section):
    max_in_a_row: Count = _about("This many skipped steps in a row end the run as diverged.", 5)
    rollbacks: Whole = _about("How often a diverging run may go back to a healthy checkpoint.", 0)
    rollback_lr_factor: Annotated[float, Field(gt=0, le=1), BeforeValidator(values.number)] = _about(
        "Each rollback multiplies the rate by this.", 0.3
    )
    max_grad_norm: Positive | None = _about("Skip a step whose gradient norm is above this.")
    spike_factor: Annotated[float, Field(gt=1), BeforeValidator(values.number)] | None = _about(
        "Mark a loss this many times its recent level as a spike; null marks none.", 10.0
    )
    rollback_on_spike: Flag = _about("Roll back on a spike too.", False)
    diagnose: Flag = _about("Run a non-finite step's batch again to find where the value appears.", True)
    keep_batches: Whole = _about("How many such batches to keep.", 3)
    detect_anomaly: Flag = _about("Turn on autograd's anomaly detection and fail at the first NaN.", False)


class EvaluationSettings(Section):
    every_epochs: Count | None = _about(
        "Evaluate every this many epochs. Null if only `every_steps` is set.", 1
    )
    every_steps: Count | None = _about("Evaluate every this many steps.")
    at_start: Flag = _about("Evaluate before the first step.", False)
    batch_size: Count | None = _about("In place of `data.batch_size`.")
    max_batches: Count | None = _about("Evaluate at most this many batches of each set.")
    quick_every_steps: Count | None = _about("Score one fixed batch every this many steps. It picks nothing.")

    @model_validator(mode="before")
    @classmethod
    def _steps_replace_epochs(cls, value: Any) -> Any:
        by_steps = isinstance(value, dict) and value.get("every_steps") is not None
        return {"every_epochs": None} | value if by_steps else value


class Parameters(Section):
    match: values.Texts = _about("Glob patterns on parameter names.", [])
    types: values.Texts = _about("Names of layer classes.", [])
    ndim: values.Wholes = _about("Numbers of dimensions.", [])


class TurnSettings(Parameters):
    step: Component = Field(description="The turn's `step(model, batch, context)`.")
    optimizer: values.Optimizer | None = _about("In place of `optimizer`.")
    scheduler: values.Scheduler | None = _about("In place of `scheduler`.")
    clip_norm: Positive | None = _about("In place of `train.clip_norm`.")
    every: Count = _about("The turn runs in every step that is a multiple of this.", 1)

    @model_validator(mode="before")
    @classmethod
    def _whole_or_not_at_all(cls, value: Any) -> Any:
        for key in ("optimizer", "scheduler") if isinstance(value, dict) else ():
            if type(own := value.get(key)) is dict and not values.is_spec(own):
                raise BadEntry(
                    key, f"needs a _target_ and all its arguments: it replaces the config's {key} whole"
                )
        return value


class GroupSettings(Parameters):
    lr: values.NonNegative | None = _about("The group's own rate.")
    lr_scale: values.NonNegative | None = _about("The group's rate as a multiple of the optimizer's.")
    weight_decay: values.NonNegative | None = _about("The group's own weight decay.")
    optimizer: values.Optimizer | None = _about("The group's own optimizer.")
    frozen_until_epoch: Count | None = _about("The group stays frozen until this epoch.")


class Monitor(Section):
    name: Text = Field(description="A logged name, such as `val/accuracy`.")
    mode: Annotated[Literal["min", "max"], AnyCase] | None = _about(
        "Which way is better. Losses and built-in metrics know their own."
    )


class Folds(Section):
    k: Annotated[int, Field(ge=2), BeforeValidator(values.whole_number)] = Field(
        description="How many folds."
    )
    only: values.Wholes | None = _about("Train just these folds, counted from 1.")
    current: Count | None = _about("Set by the trainer, in each fold's own config.")

    @model_validator(mode="after")
    def _within_k(self) -> Self:
        if self.only is not None and (not self.only or len(set(self.only)) < len(self.only)):
            raise BadEntry("only", "must name at least one fold, and none twice")
        for key, folds in (("only", self.only or []), ("current", [self.current or 1])):
            if not all(1 <= fold <= self.k for fold in folds):
                raise BadEntry(key, f"the folds are numbered 1 to {self.k}")
        return self


class Layers(Section):
    match: values.Texts = _about("Glob patterns on the layers' names.", [])
    types: values.Texts = _about("Names of layer classes.", [])


class MemorySettings(Section):
    recompute: Layers | None = _about("Layers whose activations are recomputed in the backward pass.")
    split: Annotated[int | Literal["auto"], _auto_or(Count)] = _about(
        "Pieces that each batch is cut into. `auto` doubles them when memory runs out.", 1
    )

    @model_validator(mode="after")
    def _names_layers(self) -> Self:
        if self.recompute is not None and not (self.recompute.match or self.recompute.types):
            raise BadEntry("recompute", "must say which layers, as in `{types: Block}`")
        return self


class DistributedSettings(Section):
    shard: Annotated[Layers | None, _switch(Layers)] = _about(
        "Shard the model with FSDP2: `true`, or the layers to shard one by one."
    )
    sync_batchnorm: Flag = _about("Compute BatchNorm's statistics over all ranks.", False)
    find_unused_parameters: Flag = _about("Allow parameters that get no gradient in some steps.", False)
    timeout_minutes: Positive = _about("How long a rank waits for the others.", 30.0)


class SpeedSettings(Section):
    channels_last: Flag = _about("Keep the model and its images in channels-last memory format.", False)
    tf32: Flag = _about("Allow TF32 matrix products on GPUs that have them.", False)
    cuda_wait: Annotated[Literal["auto", "spin", "yield", "block"], AnyCase] = _about(
        "How the CPU waits for the GPU.", "auto"
    )
    fetch_ahead: Flag | None = _about(
        "Fetch a GPU's next batch before the update. Null does, unless a callback might change a stream."
    )
    fused: Flag = _about("Use an optimizer's fused kernel where it has one.", True)
    threads: Count | None = _about("Torch's CPU threads; null leaves its own choice.")


class StallSettings(Section):
    after_minutes: Annotated[float | Literal["auto"], _auto_or(Positive)] = _about(
        "This long without progress is a stall. `auto` follows from the run's own pace.", "auto"
    )
    action: Annotated[Literal["warn", "quit"], AnyCase] = _about("`quit` ends a stalled run with 75.", "warn")


class NotifySettings(Section):
    urls: values.Texts = _about("Apprise URLs, each as `${env:NAME}`.", [])
    events: Annotated[
        list[Annotated[Literal["finished", "failed", "diverged", "stalled"], AnyCase]],
        BeforeValidator(values.as_list),
    ] = _about("What to send word of.", ["finished", "failed", "diverged", "stalled"])


class TensorBoardSettings(Section):
    histograms_every_steps: Count | None = _about("Log weight and gradient histograms every this many steps.")


class MlflowSettings(Section):
    uri: Text | None = _about("The tracking server; null leaves it to MLflow's environment.")
    experiment: Text | None = _about("The experiment's name.")


class LogSettings(Section):
    tensorboard: Annotated[TensorBoardSettings | None, _switch(TensorBoardSettings)] = _about(
        "`true`, or a mapping of options, writes TensorBoard's files."
    )
    mlflow: Annotated[MlflowSettings | None, _switch(MlflowSettings)] = _about(
        "Also log to an MLflow server."
    )
    sinks: values.Components = _about("Your own readers of the run's events, by name.", {})
    layers: Flag = _about("Sample statistics of each layer.", True)
    system: Flag = _about("Sample the load on CPU, memory and GPU.", True)


DEVICE_NAMES = "auto, cpu, mps, cuda (also for ROCm) or another that torch knows, such as xpu or cuda:1"


def _device(value: Any) -> str:
    name = values.text(value).strip().lower()
    if not re.fullmatch(r"(?!gpu|auto:|cpu:)[a-z_]+(:[0-9]+)?", name):  # torch is asked later
        raise ValueError(f"must be {DEVICE_NAMES}, not {name!r}")
    return name


def _devices(value: Any) -> int | list[int]:
    if not isinstance(value, list):
        return int(TypeAdapter(Count).validate_python(value))
    gpus: list[int] = TypeAdapter(list[Whole]).validate_python(value)
    if not gpus or len(set(gpus)) < len(gpus):
        raise ValueError("must list at least one GPU, and none twice")
    return gpus


def _flag_or_options(value: Any) -> Any:
    return value or True if isinstance(value, dict) else values.flag(value)


class Settings(Section):
    name: Annotated[str, BeforeValidator(values.folder_name)] = _about(
        "Runs go to `runs/NAME/`. By default the first file's stem.", "run"
    )
    tags: values.Texts = _about("Labels recorded with the run.", [])
    vars: Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)] = _about(
        "Free values, and components that are built once.", {}
    )
    seed: Whole | None = _about("Every random draw derives from it. Null draws one and records it.", 0)
    device: Annotated[str, BeforeValidator(_device)] = _about(
        "`auto` is the accelerator that torch finds, else cpu. Or name one: `cpu`, `cuda:1`, `xpu`.", "auto"
    )
    devices: Annotated[
        int | list[int], PlainValidator(_devices, json_schema_input_type=Count | list[Whole])
    ] = _about("Processes on this machine, one per GPU; or a list of GPUs.", 1)
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp64"], AnyCase] = _about(
        "The precision of the forward pass.", "fp32"
    )
    deterministic: Flag = _about("Repeatable GPU kernels, at a cost in speed.", False)
    compile: Annotated[
        bool | dict[str, Any], PlainValidator(_flag_or_options, json_schema_input_type=bool | dict[str, Any])
    ] = _about("`true`, or a mapping of its options, runs the model through `torch.compile`.", False)
    data: DataSettings = Field(description="The data sets and how they are loaded.")
    model: Component = Field(description="A `torch.nn.Module`.")
    model_input: Annotated[Literal["auto", "first", "batch", "kwargs"], AnyCase] = _about(
        "Without a `step`, the model gets the batch's first item, the whole batch, or `**batch`.", "auto"
    )
    loss: Component | None = _about("Called with the model's output and the target.")
    step: Component | None = _about("Your `step(model, batch, context)`, in place of `loss(model(x), y)`.")
    metrics: Annotated[
        list[Component], BeforeValidator(values.as_list, json_schema_input_type=list[Component] | Component)
    ] = _about("Such as `[accuracy]`.", [])
    optimizer: values.Optimizer = _about("Any torch optimizer.", {values.TARGET: "AdamW"})
    groups: Annotated[dict[str, GroupSettings], BeforeValidator(values.named)] = _about(
        "Parameter groups, by name.", {}
    )
    turns: Annotated[dict[str, TurnSettings], BeforeValidator(values.named)] = _about(
        "Parts of the model that train in turn, as a GAN's do, by name.", {}
    )
    scheduler: values.Scheduler | None = _about("Any torch scheduler. ReduceLROnPlateau is fed by `monitor`.")
    monitor: Annotated[Monitor | None, _shorthand("name", Monitor | str | None)] = _about(
        "The value that picks `best.pt`. By default `val/loss`, or `train/loss` without `data.val`."
    )
    final_weights: Annotated[Literal["auto", "best", "last"], AnyCase] = _about(
        "What `model.pt` holds. `auto` is `best` when `stop.patience` is set.", "auto"
    )
    train: TrainSettings = _section(TrainSettings, "The run's length and its steps.")
    evaluation: EvaluationSettings = _section(EvaluationSettings, "When to evaluate.")
    stop: StopSettings = _section(StopSettings, "When to end early.")
    quit_after_minutes: Positive | None = _about("Save and leave this long after the launch's start.")
    checkpoint: CheckpointSettings = _section(CheckpointSettings, "Saving and keeping.")
    nan: NanSettings = _section(NanSettings, "The guard against non-finite steps.")
    folds: Annotated[Folds | None, _shorthand("k", Folds | int | None)] = _about(
        "Cross-validation: the number of folds, or a mapping."
    )
    distributed: DistributedSettings = _section(DistributedSettings, "Several ranks.")
    memory: MemorySettings = _section(MemorySettings, "For a model or a batch that does not fit.")
    stall: StallSettings = _section(StallSettings, "A run that makes no progress.")
    notify: NotifySettings = _section(NotifySettings, "Messages about a run that nobody watches.")
    speed: SpeedSettings = _section(SpeedSettings, "Tuning for the hardware.")
    log: LogSettings = _section(LogSettings, "What is recorded, and where.")
    callbacks: values.Components = _about("Callbacks, by name. Null drops one.", {})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        first = next(iter(self.turns), None)
        if self.stop.min_lr is not None and self.for_turn(first, "scheduler")[1] is None:
            raise BadEntry("stop.min_lr", "waits for the scheduler's own rate, and there is no scheduler")
        is_sharded, splits_itself = self.distributed.shard is not None, self.memory.split == "auto"
        if not self.turns:
            return self
        for key, is_set, reason in (
            ("groups", self.groups, "each turn has its parameters, and its optimizer may form groups"),
            ("model_input", self.model_input != "auto", "their step functions call the model"),
            ("distributed.shard", is_sharded, "a turn calls parts of the model, past their gathering"),
            ("memory.split", splits_itself, "`auto` cannot try a later turn again, so give a number"),
        ):
            if is_set:
                raise BadEntry(key, f"cannot stand beside `turns`: {reason}")
        for name in self.turns:
            if not re.fullmatch(r"[\w-]+", name) or name in self.callbacks:
                raise BadEntry(
                    f"turns.{name}", "needs a name of letters, digits, _ and - that no callback has"
                )
        if all(turn.every > 1 for turn in self.turns.values()):
            raise BadEntry(
                f"turns.{first}.every", "some steps would have no turn: one must run in every step"
            )
        return self

    def for_turn(self, turn: str | None, key: str) -> tuple[str, Any]:
        """The `optimizer`, `scheduler` or `train.clip_norm` that a turn goes by: its key and its value."""
        name = key.rpartition(".")[2]
        if turn is not None and (own := getattr(self.turns[turn], name)) is not None:
            return f"turns.{turn}.{name}", own
        return key, attrgetter(key)(self)

    @property
    def ends_with_best(self) -> bool:
        return self.final_weights == "best" or (self.final_weights == "auto" and bool(self.stop.patience))


def _settings(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in get_args(field.annotation) or [field.annotation]:
            if inner in Section.__subclasses__() and inner is not EvalSet:  # those go by names, as groups do
                yield from _settings(inner, f"{prefix}{name}.")


def _defaults(section: Any) -> dict[str, Any]:
    defaults = {}
    for name, field in section.model_fields.items():
        if field.annotation in Section.__subclasses__():
            defaults[name] = _defaults(field.annotation)
        elif not field.is_required():
            defaults[name] = field.default
    return defaults


SETTINGS_BY_KEY = dict(_settings(Settings))
DEFAULTS = _defaults(Settings)
