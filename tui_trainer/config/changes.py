"""What differs between two configs, and whether a run can take each difference."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from types import NoneType
from typing import Any

from tui_trainer.config.config import NOT_IDENTIFYING, Config, is_under, leaves
from tui_trainer.config.errors import ConfigError, did_you_mean
from tui_trainer.config.reading.interpolation import without_digests
from tui_trainer.config.reading.paths import FOLDER_TARGET, PATH_ARGUMENT
from tui_trainer.config.schema import DEFAULTS, SETTINGS_BY_KEY
from tui_trainer.config.values import REF, TARGET, VALUE, Scalar, as_list, read_flag, read_number, read_scalar


@dataclass(frozen=True)
class Change:
    """A key that one side lacks is None there."""

    key: str
    old: Any
    new: Any


class Reach(Enum):
    LIVE = "live"  # the running job takes it
    RELAUNCH = "relaunch"  # the run takes it at its next launch
    FIXED = "fixed"  # it would be another run


_LIVE_KEYS = (
    *("optimizer.lr", "optimizer.weight_decay", "quit_after_minutes"),
    *(f"train.{name}" for name in ("clip_norm", "clip_value", "epochs", "steps", "warmup_steps")),
    *(f"evaluation.{name}" for name in ("every_epochs", "every_steps", "quick_every_steps")),
    *(
        key
        for key in SETTINGS_BY_KEY
        if key.startswith(("stop.", "checkpoint.every", "checkpoint.keep", "nan."))
    ),
)
_LIVE_NUMBER = re.compile(r"(loss\.weights\.|scheduler\.)(?!_\w+_$)[^.]+")
_OF_A_TURN = re.compile(r"turns\.[^.]+\.(clip_norm|(?:optimizer|scheduler)\..+)")
_ABOVE_ZERO = re.compile(r"optimizer\.lr|scheduler\.step_size")
_RELAUNCH_SECTIONS = (
    *("device", "devices", "deterministic", "compile", "tags", "log", "name", "final_weights", "folds.only"),
    *("data.workers", "data.on_device", "data.batch_size", "data.test", "evaluation", "distributed", "speed"),
    *("metrics", "monitor", "data.drop_last", "memory", "stall", "notify", "checkpoint.trainable_only"),
)
# A run from before one of these keys existed has had its default.
_ALWAYS_THERE = {key: value for key, value in leaves(DEFAULTS) if key in SETTINGS_BY_KEY and value != []}
_NAMED_IN_FULL = re.compile(r".*/[^/}]+\.py:[\w.]+")  # no variable picks the file or the class
_PLACE_OR_CREDENTIAL = re.compile(
    r"/|path|dir|root|file|folder|home|scratch|token\b|secret|password|key\b", re.I
)


def diff(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """The differences between two `Config.flat`."""

    def value(flat: Mapping[str, Any], key: str) -> Any:
        return flat.get(key, _ALWAYS_THERE.get(key))

    def differs(key: str) -> bool:
        if value(old, key) != value(new, key):
            return True
        # To a component, an argument that is null is not the same as one left out.
        target = f"{key.rpartition('.')[0]}.{TARGET}"
        is_called = all(target in flat or f"{target}.{REF}" in flat for flat in (old, new))
        is_argument = is_called and (key in old) != (key in new)
        return is_argument and not any(other.startswith(f"{key}.") for other in (*old, *new))

    return [Change(key, value(old, key), value(new, key)) for key in {**old, **new} if differs(key)]


def without_turn(key: str) -> str:
    """The key that a turn's own stands in for: `optimizer.lr` for `turns.d.optimizer.lr`."""
    found = _OF_A_TURN.fullmatch(key)
    return key if found is None else "train.clip_norm" if found[1] == "clip_norm" else found[1]


def reach(change: Change) -> Reach:
    key, values = without_turn(change.key), (change.old, change.new)
    # A variable's value is hidden, but as a rate it can only be a number.
    are_numbers = all(
        type(value) in (int, float, NoneType) or (key.endswith("_lr") and "${env:" in str(value))
        for value in values
    )
    if key in _LIVE_KEYS or (_LIVE_NUMBER.fullmatch(key) and are_numbers):
        return Reach.LIVE
    if key == "scheduler.mode" and all(value in (None, "min", "max") for value in values):
        return Reach.RELAUNCH  # a plateau scheduler's must follow the monitor's
    return Reach.RELAUNCH if is_under(key, _RELAUNCH_SECTIONS) or _is_move(change) else Reach.FIXED


def changes_results(change: Change) -> bool:
    return not (is_under(change.key, NOT_IDENTIFYING) or _is_move(change))


def new_metrics(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[int]:
    """The places in the list of the metrics that `old` does not have, with these arguments and this name."""
    known = _metrics(old).values()
    return [
        index
        for index, metric in _metrics(new).items()
        if not any(all(map(_is_move, diff(other, metric))) for other in known)
    ]


def _metrics(flat: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """Each one's keys, as if it were the only one. A list of nothing but live objects is one flat value."""
    metrics = {index: {"metric": live} for index, live in enumerate(as_list(flat.get("metrics")))}
    for key, value in flat.items():
        if found := re.fullmatch(r"metrics\.(\d+)(.*)", key):
            metrics.setdefault(int(found[1]), {})[f"metric{found[2]}"] = value
    # Metrics of one name are numbered in the list's order, so a name may pass from one to another.
    namesakes: Counter[str] = Counter()
    for metric in metrics.values():
        name = repr([metric.get(f"metric.{key}") for key in (TARGET, "name", "k")])
        namesakes[name] += 1
        metric["number"] = namesakes[name]
    return metrics


def _is_move(change: Change) -> bool:
    """Whether both values name the same thing, in another place."""
    old, new, name = change.old, change.new, change.key.rpartition(".")[2]
    if name == "root" and change.key.startswith("data.") and None in (old, new):
        return True
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(a == b or _is_move(Change(change.key, a, b)) for a, b in zip(old, new, strict=True))
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if (template := without_digests(old)) != old and template == without_digests(new):
        if name in (TARGET, VALUE):
            return bool(_NAMED_IN_FULL.fullmatch(template))
        return bool(_PLACE_OR_CREDENTIAL.search(f"{name} {template}"))
    old_target, new_target = FOLDER_TARGET.fullmatch(old), FOLDER_TARGET.fullmatch(new)
    if old_target and new_target:
        is_same_file = not old_target[1].endswith(".py") or _is_moved_path(old_target[1], new_target[1])
        return old_target[2] == new_target[2] and is_same_file
    is_path = bool(PATH_ARGUMENT.fullmatch(name)) or (os.path.exists(new) and "/" in old + new)  # noqa: PTH110
    is_absolute = old.startswith("/") and new.startswith("/")
    return name == "root" or ((is_path or is_absolute) and _is_moved_path(old, new))


def _is_moved_path(old: str, new: str) -> bool:
    # os.path answers False for text that cannot be a path, where Path raises.
    is_renamed = os.path.exists(new) and not os.path.exists(old)  # noqa: PTH110
    return PurePath(old).name == PurePath(new).name or is_renamed


def parse_settings(pairs: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs for a running job: only keys that can change live, and only plain values."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals and text):
            raise ConfigError(f"{pair!r} must be KEY=VALUE")
        if (plain := without_turn(key)) not in _LIVE_KEYS and not _LIVE_NUMBER.fullmatch(plain):
            if key in SETTINGS_BY_KEY or is_under(key, ("model", "loss", "scheduler", "data", "turns")):
                raise ConfigError(f"{key}: cannot change while the run is training")
            raise ConfigError(f"{key}: is no key that can change live{did_you_mean(key, _LIVE_KEYS)}")
        settings[key] = _live_value(key, text)
    return settings


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Live settings on top of a config. None takes an argument away from its component."""
    unset = (key for key, value in settings.items() if value is None)
    absent = {key for key in unset if without_turn(key) not in SETTINGS_BY_KEY}
    if deletions := [f"~{key}" for key in absent if key in config.flat]:
        config = config.with_overrides(deletions)
    values = {key: value for key, value in settings.items() if key not in absent}
    return config.with_values(values) if values else config


def _live_value(key: str, text: str) -> Scalar:
    value = read_scalar(text)
    field = SETTINGS_BY_KEY.get(plain := without_turn(key))
    if field is not None and field.annotation is bool:
        if (flag := read_flag(value)) is None:
            raise ConfigError(f"{key}: must be true or false, not {text!r}")
        return flag
    if value is None and field is not None:
        return None
    if key == "stop.wait_for":
        if not re.fullmatch(r"[\w -]+", text):
            raise ConfigError(f"{key}: must be a callback's name, not {text!r}")
        return text
    number = read_number(text.strip("'\""))
    if number is None or not math.isfinite(number):
        raise ConfigError(f"{key}: must be a finite number, not {text!r}")
    # A component checks its arguments when it is built, if at all, and these are set on a built one.
    if _ABOVE_ZERO.fullmatch(plain) and number <= 0:
        raise ConfigError(f"{key}: must be above 0, not {text}")
    if plain.startswith(("optimizer.", "scheduler.")) and number < 0:
        raise ConfigError(f"{key}: must not be negative, as {text} is")
    return number
