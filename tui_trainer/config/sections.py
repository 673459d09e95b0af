"""The keys of a config's sections, with their types, defaults and meanings. `schema.py` has the top level."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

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


def about(description: str, default: Any = None) -> Any:
    return Field(default, description=description)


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
    batch_size: Count | None = about("In place of `evaluation.batch_size`.")
    collate: Component | None = about("In place of `data.collate`.")
    sampler: Component | None = about("Picks the samples to evaluate.")
    max_batches: Count | None = about("In place of `evaluation.max_batches`.")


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
    val: EvalSets = about("A data set, a share of `train` such as 0.1, or a mapping of names to those.")
    test: EvalSets = about("A data set, or a mapping of names to data sets. Scores `model.pt`, once.")
    batch_size: Count | None = about("Samples a batch, per process; null when the set yields batches.", 64)
    shuffle: Flag = about("Shuffle the training set. Evaluation never shuffles.", True)
    drop_last: Flag = about("Leave out a short last batch in training.", False)
    workers: Whole = about("Loader processes; 0 loads in the training process.", 0)
    collate: Component | None = about("Makes a batch from a list of samples.")
    train_collate: Component | None = about("In training, in place of `collate`. Mixup goes here.")
    sampler: Component | None = about("Gives the order of the training samples.")
    batch_sampler: Component | None = about("Gives the indices of each training batch.")
    split_seed: Whole | None = about("Decides validation shares and folds. Null is `seed`.")
    on_device: Flag = about("Keep a data set of tensors on the training device.", False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sampler is not None and self.batch_sampler is not None:
            raise BadEntry("batch_sampler", "cannot be used together with data.sampler")
        tests = self.test.values() if isinstance(self.test, dict) else [self.test]
        if any(test is not None and isinstance(test.dataset, float) for test in tests):
            raise BadEntry("test", "must be a data set: only data.val can be a share of data.train")
        return self


class TrainSettings(Section):
    epochs: Count | None = about("The run's length in epochs; 10 when neither limit is given.")
    steps: Count | None = about("The run's length in steps.")
    steps_per_epoch: Count | None = about("Epochs of this many steps, cycling through the data.")
    accumulate: Count = about("Batches whose gradients make one step.", 1)
    clip_norm: Positive | None = about("Scale the gradients down to at most this norm.")
    clip_value: Positive | None = about("Clamp each element of the gradients to plus or minus this.")
    warmup_steps: Whole = about("Steps over which the rate rises linearly to its full value.", 0)
    schedule_after_warmup: Flag = about("Start the scheduler when the warm-up ends.", False)
    scheduler_interval: Annotated[Literal["auto", "epoch", "step"], AnyCase] = about(
        "`auto` is `step` for OneCycleLR, CyclicLR and runs limited by steps alone, else `epoch`.", "auto"
    )


class StopSettings(Section):
    patience: Count | None = about("Stop after this many scheduled evaluations without a new best.")
    min_epochs: Whole = about("Never stop early before this many epochs.", 0)
    min_lr: values.NonNegative | None = about("Stop when the scheduler's own rate has fallen to this.")
    target: values.Number | None = about("Stop when the monitored value reaches this.")
    wait_for: Text | None = about("The name of a callback that must be done before `target` counts.")


class CheckpointSettings(Section):
    every_steps: Count | None = about("Save every this many steps.")
    every_epochs: Count | None = about("Save every this many epochs.", 1)
    every_minutes: Positive | None = about("Save every this many minutes.", 10.0)
    keep: Count | None = about("How many of the newest to keep; null keeps all.", 3)
    keep_every_epochs: Count | None = about("Also keep one for every this many epochs.")
    keep_every_hours: Positive | None = about("Also keep one for every this many hours.")
    trainable_only: Flag = about("Leave out frozen parameters, which building the model brings back.", False)


class NanSettings(Section):
    max_in_a_row: Count = about("This many skipped steps in a row end the run as diverged.", 5)
    rollbacks: Whole = about("How often a diverging run may go back to a healthy checkpoint.", 0)
    rollback_lr_factor: Annotated[float, Field(gt=0, le=1), BeforeValidator(values.number)] = about(
        "Each rollback multiplies the rate by this.", 0.3
    )
    max_grad_norm: Positive | None = about("Skip a step whose gradient norm is above this.")
    spike_factor: Annotated[float, Field(gt=1), BeforeValidator(values.number)] | None = about(
        "Mark a loss this many times its recent level as a spike; null marks none.", 10.0
    )
    rollback_on_spike: Flag = about("Roll back on a spike too.", False)
    diagnose: Flag = about("Run a non-finite step's batch again to find where the value appears.", True)
    keep_batches: Whole = about("How many such batches to keep.", 3)
    detect_anomaly: Flag = about("Turn on autograd's anomaly detection and fail at the first NaN.", False)


class EvaluationSettings(Section):
    every_epochs: Count | None = about(
        "Evaluate every this many epochs. Null if only `every_steps` is set.", 1
    )
    every_steps: Count | None = about("Evaluate every this many steps.")
    at_start: Flag = about("Evaluate before the first step.", False)
    batch_size: Count | None = about("In place of `data.batch_size`.")
    max_batches: Count | None = about("Evaluate at most this many batches of each set.")
    quick_every_steps: Count | None = about("Score one fixed batch every this many steps. It picks nothing.")

    @model_validator(mode="before")
    @classmethod
    def _steps_replace_epochs(cls, value: Any) -> Any:
        by_steps = isinstance(value, dict) and value.get("every_steps") is not None
        return {"every_epochs": None} | value if by_steps else value


class Parameters(Section):
    match: values.Texts = about("Glob patterns on parameter names.", [])
    types: values.Texts = about("Names of layer classes.", [])
    ndim: values.Wholes = about("Numbers of dimensions.", [])


class TurnSettings(Parameters):
    step: Component = Field(description="The turn's `step(model, batch, context)`.")
    optimizer: values.Optimizer | None = about("In place of `optimizer`.")
    scheduler: values.Scheduler | None = about("In place of `scheduler`.")
    clip_norm: Positive | None = about("In place of `train.clip_norm`.")
    every: Count = about("The turn runs in every step that is a multiple of this.", 1)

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
    lr: values.NonNegative | None = about("The group's own rate.")
    lr_scale: values.NonNegative | None = about("The group's rate as a multiple of the optimizer's.")
    weight_decay: values.NonNegative | None = about("The group's own weight decay.")
    optimizer: values.Optimizer | None = about("The group's own optimizer.")
    frozen_until_epoch: Count | None = about("The group stays frozen until this epoch.")


class Monitor(Section):
    name: Text = Field(description="A logged name, such as `val/accuracy`.")
    mode: Annotated[Literal["min", "max"], AnyCase] | None = about(
        "Which way is better. Losses and built-in metrics know their own."
    )


class Folds(Section):
    k: Annotated[int, Field(ge=2), BeforeValidator(values.whole_number)] = Field(
        description="How many folds."
    )
    only: values.Wholes | None = about("Train just these folds, counted from 1.")
    current: Count | None = about("Set by the trainer, in each fold's own config.")

    @model_validator(mode="after")
    def _within_k(self) -> Self:
        if self.only is not None and (not self.only or len(set(self.only)) < len(self.only)):
            raise BadEntry("only", "must name at least one fold, and none twice")
        for key, folds in (("only", self.only or []), ("current", [self.current or 1])):
            if not all(1 <= fold <= self.k for fold in folds):
                raise BadEntry(key, f"the folds are numbered 1 to {self.k}")
        return self


class Layers(Section):
    match: values.Texts = about("Glob patterns on the layers' names.", [])
    types: values.Texts = about("Names of layer classes.", [])


class MemorySettings(Section):
    recompute: Layers | None = about("Layers whose activations are recomputed in the backward pass.")
    split: Annotated[int | Literal["auto"], _auto_or(Count)] = about(
        "Pieces that each batch is cut into. `auto` doubles them when memory runs out.", 1
    )

    @model_validator(mode="after")
    def _names_layers(self) -> Self:
        if self.recompute is not None and not (self.recompute.match or self.recompute.types):
            raise BadEntry("recompute", "must say which layers, as in `{types: Block}`")
        return self


class DistributedSettings(Section):
    shard: Annotated[Layers | None, _switch(Layers)] = about(
        "Shard the model with FSDP2: `true`, or the layers to shard one by one."
    )
    sync_batchnorm: Flag = about("Compute BatchNorm's statistics over all ranks.", False)
    find_unused_parameters: Flag = about("Allow parameters that get no gradient in some steps.", False)
    timeout_minutes: Positive = about("How long a rank waits for the others.", 30.0)


class SpeedSettings(Section):
    channels_last: Flag = about("Keep the model and its images in channels-last memory format.", False)
    tf32: Flag = about("Allow TF32 matrix products on GPUs that have them.", False)
    cuda_wait: Annotated[Literal["auto", "spin", "yield", "block"], AnyCase] = about(
        "How the CPU waits for the GPU.", "auto"
    )
    fetch_ahead: Flag | None = about(
        "Fetch a GPU's next batch before the update. Null does, unless a callback might change a stream."
    )
    fused: Flag = about("Use an optimizer's fused kernel where it has one.", True)
    threads: Count | None = about("Torch's CPU threads; null leaves its own choice.")


class StallSettings(Section):
    after_minutes: Annotated[float | Literal["auto"], _auto_or(Positive)] = about(
        "This long without progress is a stall. `auto` follows from the run's own pace.", "auto"
    )
    action: Annotated[Literal["warn", "quit"], AnyCase] = about("`quit` ends a stalled run with 75.", "warn")


class NotifySettings(Section):
    urls: values.Texts = about("Apprise URLs, each as `${env:NAME}`.", [])
    events: Annotated[
        list[Annotated[Literal["finished", "failed", "diverged", "stalled"], AnyCase]],
        BeforeValidator(values.as_list),
    ] = about("What to send word of.", ["finished", "failed", "diverged", "stalled"])


class TensorBoardSettings(Section):
    histograms_every_steps: Count | None = about("Log weight and gradient histograms every this many steps.")


class MlflowSettings(Section):
    uri: Text | None = about("The tracking server; null leaves it to MLflow's environment.")
    experiment: Text | None = about("The experiment's name.")


class LogSettings(Section):
    tensorboard: Annotated[TensorBoardSettings | None, _switch(TensorBoardSettings)] = about(
        "`true`, or a mapping of options, writes TensorBoard's files."
    )
    mlflow: Annotated[MlflowSettings | None, _switch(MlflowSettings)] = about("Also log to an MLflow server.")
    sinks: values.Components = about("Your own readers of the run's events, by name.", {})
    layers: Flag = about("Sample statistics of each layer.", True)
    system: Flag = about("Sample the load on CPU, memory and GPU.", True)
