"""The numbers in a journal's events, as arrays."""

import struct
from array import array
from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np
from msgspec.structs import replace

from tui_trainer.run.events import Evaluated, Scalars

Numbers = Scalars | Evaluated
Points = tuple["array[float]", "array[float]"]  # steps, and their values


def continues(before: Scalars, block: Scalars) -> bool:
    has_no_gap = before.steps is None and block.steps is None and block.first_step == before.step + 1
    return has_no_gap and block.columns.keys() == before.columns.keys()


def as_one_block(run: Sequence[Scalars]) -> Scalars:
    columns: dict[str, list[float | None]] = {
        name: reduce(iadd, [block.columns[name] for block in run], []) for name in run[0].columns
    }
    return replace(run[-1], first_step=run[0].first_step, columns=columns)


def columns_of(event: Numbers) -> dict[str, Points]:
    if isinstance(event, Evaluated):
        return {name: (array("d", [event.step]), array("d", [value])) for name, value in event.values.items()}
    steps = array("d", event.steps or np.arange(event.first_step, event.step + 1, dtype=float).tobytes())
    columns = {}
    for name, column in event.columns.items():
        try:
            columns[name] = steps, array("d", struct.pack(f"{len(steps)}d", *column))  # by far the quickest
        except struct.error:  # None, where a step did not log the name
            logged = {step: entry for step, entry in zip(steps, column, strict=False) if entry is not None}
            columns[name] = array("d", logged), array("d", logged.values())
    return columns
