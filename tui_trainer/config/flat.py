"""A config as plain JSON data by dotted key, with no live object and no value from the environment."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from tui_trainer.config.fields import REF, Section, is_spec
from tui_trainer.config.reading.tree import KeyPath, Live, dotted, items_of, map_items
from tui_trainer.config.scalars import is_scalar
from tui_trainer.config.schema import EvalSet, Settings, names_sets


def flatten(
    settings: Settings, values: Any, masked: Any, lives: Collection[int], referenced: set[KeyPath]
) -> dict[str, Any]:
    """`values` and `masked` are the settings as written, with and without the environment's values."""
    data = _plain(settings, lives)
    for path, _, mask in masks(values, masked):
        data = _with_mask(data, _long_path(values, path), mask)
    for split in ("val", "test"):
        data["data"][split] = _short_sets(data["data"][split])
    flat = dict(leaves(data))
    for name in _spent_vars(data["vars"], flat, referenced):
        flat = {key: value for key, value in flat.items() if not f"{key}.".startswith(f"vars.{name}.")}
    return flat


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[str, Any]]:
    """A list is one value unless it holds mappings."""
    is_open_list = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if not (isinstance(value, dict) or is_open_list):
        yield dotted(path), value
        return
    for key, item in items_of(value):
        yield from leaves(item, (*path, key))


def _plain(value: Any, lives: Collection[int]) -> Any:
    if id(value) in lives:
        return f"<live {Live.of(value).label}>"
    if isinstance(value, Section | dict):
        return {str(key): _plain(item, lives) for key, item in dict(value).items()}
    if isinstance(value, list):
        return [_plain(item, lives) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def masks(value: Any, masked: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any, str]]:
    """Each value that the environment has a part in, and what is written in its place."""
    for key, item in items_of(masked):
        yield from masks(value[key], item, (*path, key))
    if isinstance(masked, str) and masked != value:
        yield path, value, masked


def _long_path(values: Any, path: KeyPath) -> KeyPath:
    """Where the settings hold a value that was written in a short form."""
    if path[0] == "metrics" and is_spec(values["metrics"]):
        return ("metrics", 0, *path[1:])
    if path[:2] not in (("data", "val"), ("data", "test")):
        return path
    written = values["data"][path[1]]
    depth = 3 if names_sets(written) else 2
    written = written[path[2]] if depth == 3 else written
    return (*path[:depth], "dataset", *path[depth:]) if is_spec(written) else path


def _with_mask(data: Any, path: KeyPath, mask: str) -> Any:
    if not path or is_scalar(data):
        return mask
    here = str(path[0])
    return map_items(data, lambda key, item: _with_mask(item, path[1:], mask) if str(key) == here else item)


def _short_sets(data: Any) -> Any:
    """Sets under the keys that their short form has: data.val.split, not data.val.dataset.split."""
    if not (isinstance(data, dict) and data.keys() == EvalSet.model_fields.keys()):
        return map_items(data, lambda _, one: _short_sets(one))
    dataset = data["dataset"]
    options = {key: value for key, value in data.items() if key != "dataset" and value is not None}
    if not isinstance(dataset, dict):
        return {"dataset": dataset} | options if options else dataset
    return {f"dataset.{key}" if key in options else key: value for key, value in dataset.items()} | options


def _spent_vars(variables: dict[str, Any], flat: dict[str, Any], referenced: set[KeyPath]) -> list[str]:
    """Plain values that act only through `${...}`. A change to one shows in the keys that use it."""
    refs = [f"{value}." for key, value in flat.items() if key.endswith(f".{REF}")]
    names = {str(path[1]) for path in referenced if len(path) > 1 and path[0] == "vars"}
    return [
        name
        for name in names
        if not is_spec(variables[name])
        and not any(ref == "vars." or ref.startswith(f"vars.{name}.") for ref in refs)
    ]
