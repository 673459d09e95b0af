"""A config's top-level keys, and the rules that span its sections."""

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator
from pydantic.fields import FieldInfo

from tui_trainer.config import values
from tui_trainer.config.sections import (
    CheckpointSettings,
    DataSettings,
    DistributedSettings,
    EvalSet,
    EvaluationSettings,
    Folds,
    GroupSettings,
    LogSettings,
    MemorySettings,
    Monitor,
    NanSettings,
    NotifySettings,
    Section,
    SpeedSettings,
    StallSettings,
    StopSettings,
    TrainSettings,
    TurnSettings,
    about,
)
from tui_trainer.config.values import AnyCase, BadEntry, Component, Count, Flag, Positive, Whole

DEVICE_NAMES = "auto, cpu, mps, cuda (also for ROCm) or another that torch knows, such as xpu or cuda:1"


def _section(kind: type[Section], description: str) -> Any:
    return Field(default_factory=kind, description=description)


def _shorthand(key: str, accepted: Any) -> BeforeValidator:
    """Lets a mapping be written as the value of its main key."""
    return BeforeValidator(
        lambda value: value if isinstance(value, dict | Section | None) else {key: value}, accepted
    )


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
    name: Annotated[str, BeforeValidator(values.folder_name)] = about(
        "Runs go to `runs/NAME/`. By default the first file's stem.", "run"
    )
    tags: values.Texts = about("Labels recorded with the run.", [])
    vars: Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)] = about(
        "Free values, and components that are built once.", {}
    )
    seed: Whole | None = about("Every random draw derives from it. Null draws one and records it.", 0)
    device: Annotated[str, BeforeValidator(_device)] = about(
        "`auto` is the accelerator that torch finds, else cpu. Or name one: `cpu`, `cuda:1`, `xpu`.", "auto"
    )
    devices: Annotated[
        int | list[int], PlainValidator(_devices, json_schema_input_type=Count | list[Whole])
    ] = about("Processes on this machine, one per GPU; or a list of GPUs.", 1)
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp64"], AnyCase] = about(
        "The precision of the forward pass.", "fp32"
    )
    deterministic: Flag = about("Repeatable GPU kernels, at a cost in speed.", False)
    compile: Annotated[
        bool | dict[str, Any], PlainValidator(_flag_or_options, json_schema_input_type=bool | dict[str, Any])
    ] = about("`true`, or a mapping of its options, runs the model through `torch.compile`.", False)
    data: DataSettings = Field(description="The data sets and how they are loaded.")
    model: Component = Field(description="A `torch.nn.Module`.")
    model_input: Annotated[Literal["auto", "first", "batch", "kwargs"], AnyCase] = about(
        "Without a `step`, the model gets the batch's first item, the whole batch, or `**batch`.", "auto"
    )
    loss: Component | None = about("Called with the model's output and the target.")
    step: Component | None = about("Your `step(model, batch, context)`, in place of `loss(model(x), y)`.")
    metrics: Annotated[
        list[Component], BeforeValidator(values.as_list, json_schema_input_type=list[Component] | Component)
    ] = about("Such as `[accuracy]`.", [])
    optimizer: values.Optimizer = about("Any torch optimizer.", {values.TARGET: "AdamW"})
    groups: Annotated[dict[str, GroupSettings], BeforeValidator(values.named)] = about(
        "Parameter groups, by name.", {}
    )
    turns: Annotated[dict[str, TurnSettings], BeforeValidator(values.named)] = about(
        "Parts of the model that train in turn, as a GAN's do, by name.", {}
    )
    scheduler: values.Scheduler | None = about("Any torch scheduler. ReduceLROnPlateau is fed by `monitor`.")
    monitor: Annotated[Monitor | None, _shorthand("name", Monitor | str | None)] = about(
        "The value that picks `best.pt`. By default `val/loss`, or `train/loss` without `data.val`."
    )
    final_weights: Annotated[Literal["auto", "best", "last"], AnyCase] = about(
        "What `model.pt` holds. `auto` is `best` when `stop.patience` is set.", "auto"
    )
    train: TrainSettings = _section(TrainSettings, "The run's length and its steps.")
    evaluation: EvaluationSettings = _section(EvaluationSettings, "When to evaluate.")
    stop: StopSettings = _section(StopSettings, "When to end early.")
    quit_after_minutes: Positive | None = about("Save and leave this long after the launch's start.")
    checkpoint: CheckpointSettings = _section(CheckpointSettings, "Saving and keeping.")
    nan: NanSettings = _section(NanSettings, "The guard against non-finite steps.")
    folds: Annotated[Folds | None, _shorthand("k", Folds | int | None)] = about(
        "Cross-validation: the number of folds, or a mapping."
    )
    distributed: DistributedSettings = _section(DistributedSettings, "Several ranks.")
    memory: MemorySettings = _section(MemorySettings, "For a model or a batch that does not fit.")
    stall: StallSettings = _section(StallSettings, "A run that makes no progress.")
    notify: NotifySettings = _section(NotifySettings, "Messages about a run that nobody watches.")
    speed: SpeedSettings = _section(SpeedSettings, "Tuning for the hardware.")
    log: LogSettings = _section(LogSettings, "What is recorded, and where.")
    callbacks: values.Components = about("Callbacks, by name. Null drops one.", {})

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
    def device_count(self) -> int:
        return len(self.devices) if isinstance(self.devices, list) else self.devices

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
