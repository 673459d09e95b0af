"""Checks resolved values against the schema, and words what is wrong."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from tui_trainer.config import values
from tui_trainer.config.errors import ConfigError, nearest
from tui_trainer.config.reading.tree import Live, Node, locate
from tui_trainer.config.schema import SETTINGS_BY_KEY, Settings
from tui_trainer.config.values import ARGS, PARTIAL, RECURSIVE, REF, TARGET, VALUE, KeyPath, describe, dotted

_MOST_ERRORS_SHOWN = 5
_OPTIMIZER_KEYS = ("optimizer.lr", "optimizer.weight_decay", "optimizer.momentum")
_OTHER_TOOLS_NAMES = {
    "defaults": "extends",
    "learning_rate": "optimizer.lr",
    "num_workers": "data.workers",
    "max_epochs": "train.epochs",
    "max_steps": "train.steps",
}
_NAMING = {REF: "something built, such as data.train", VALUE: "an object, such as torch.bfloat16"}
_WORDING = {
    "missing": "is required",
    "greater_than": "must be above {gt:g}, not {found}",
    "greater_than_equal": "must be at least {ge:g}, not {found}",
    "less_than_equal": "must be at most {le:g}, not {found}",
    "literal_error": "must be {expected}, not {found}",
    "model_type": "must be a mapping of keys, not {found}",
    "dict_type": "must be a mapping, not {found}",
}


def validate(resolved: dict[str, Any], root: Node) -> Settings:
    specs = ((path, value) for path, value in values.walk(resolved) if values.is_spec(value))
    faults = [(dotted((*path, key)), message) for path, spec in specs for key, message in _spec_faults(spec)]
    try:
        settings = Settings.model_validate(_unwrapped(resolved))
    except ValidationError as error:
        faults += map(_fault, error.errors())
    if faults:
        lines = [str(locate(root, key.split(".")).error(key, message)) for key, message in faults]
        raise ConfigError("\n".join(lines[:_MOST_ERRORS_SHOWN]))
    return settings


def _unwrapped(value: Any) -> Any:
    return value.object if isinstance(value, Live) else values.map_items(value, lambda _, v: _unwrapped(v))


def _spec_faults(spec: dict[Any, Any]) -> Iterator[tuple[Any, str]]:
    for alone, meaning in _NAMING.items():
        if alone in spec:
            if not isinstance(spec[alone], str):
                yield alone, f"must name {meaning}, not {describe(spec[alone])}"
            yield from ((key, f"cannot stand beside {alone}") for key in spec if key != alone)
            return
    if not isinstance(spec[TARGET], str | Live) and not values.is_spec(spec[TARGET]):
        yield TARGET, f"must be a name such as nets.py:Net, not {describe(spec[TARGET])}"
    if not isinstance(spec.get(ARGS, []), list | Live):
        yield ARGS, f"must be a list, not {describe(spec[ARGS])}"
    for key in (PARTIAL, RECURSIVE):
        if values.read_flag(spec.get(key, True)) is None:
            yield key, f"must be true or false, not {describe(spec[key])}"
    yield from ((key, "an argument's name must be text") for key in spec if not isinstance(key, str))


def _fault(error: Any) -> tuple[str, str]:
    path, context = error["loc"], error.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, values.BadEntry):
        if cause.known:
            return dotted((*path, cause.key)), f"{cause}{_suggestion(str(cause.key), cause.known, path)}"
        path = (*path, cause.key)
    key = dotted(path)
    if key.startswith(("data.val", "data.test")):
        key = key.removesuffix(".dataset")
    if cause is not None:
        return key, str(cause)
    if path == ("data",) and error["type"] == "missing":
        key = "data.train"
    wording = _WORDING.get(error["type"], "{msg}")
    return key, wording.format(msg=error["msg"], found=describe(error["input"]), **context)


def _suggestion(name: str, siblings: Sequence[str], path: KeyPath) -> str:
    if ":" in name:
        return "; a space must follow the colon"
    if (name in SETTINGS_BY_KEY and "." in name) or name in _OPTIMIZER_KEYS:
        section, _, rest = name.partition(".")
        return f"; in a file, write `{section}: {{{rest}: ...}}`"
    every_key = [*SETTINGS_BY_KEY, *_OPTIMIZER_KEYS]
    sibling = nearest(name, siblings)
    elsewhere = next((key for key in every_key if key.rpartition(".")[2] == name), None)
    match = _OTHER_TOOLS_NAMES.get(name) or (elsewhere if not (path and sibling) else None)
    if match is None and sibling:
        match = dotted((*path, sibling))
    return f"; did you mean `{match}`?" if match else f"; the keys here are {', '.join(siblings)}"
