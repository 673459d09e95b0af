"""The folds' scores side by side, with their mean and deviation."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tui_trainer.run import text
from tui_trainer.run.events import Evaluated
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.history import csv_text
from tui_trainer.run.read.lineage import surviving_events
from tui_trainer.run.read.liveness import read_status

if TYPE_CHECKING:
    from tui_trainer.config.schema import Settings

Scores = Mapping[int, Mapping[str, float]]


def scores_of(fold: RunFolder, settings: Settings) -> dict[str, float]:
    """Of the weights in the fold's `model.pt`."""
    status = read_status(fold)
    step = status.best.step if settings.ends_with_best and status.best is not None else status.step
    return {
        name: value
        for event in surviving_events(fold.journal, [Evaluated])
        if isinstance(event, Evaluated)
        for name, value in event.values.items()
        if (name.startswith("val/") and event.step == step)
        or (name.startswith("test/") and event.step == status.step)
    }


def statistics(scores: Scores) -> dict[str, float]:
    """`mean/NAME`, and from two folds on the sample's standard deviation as `std/NAME`."""
    figures = {}
    for name in _names(scores):
        values = [fold[name] for fold in scores.values()]
        mean = figures[f"mean/{name}"] = sum(values) / len(values)
        if len(values) > 1:
            squares = sum((value - mean) * (value - mean) for value in values)
            figures[f"std/{name}"] = (squares / (len(values) - 1)) ** 0.5
    return figures


def write_table(file: Path, scores: Scores) -> None:
    names, figures, table = _names(scores), statistics(scores), io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["fold", *map(csv_text, names)])
    writer.writerows([number, *(fold[name] for name in names)] for number, fold in scores.items())
    writer.writerows([kind, *(figures.get(f"{kind}/{name}") for name in names)] for kind in ("mean", "std"))
    write_whole(file, table.getvalue().encode(errors="backslashreplace"))


def lines_of(metrics: Mapping[str, float]) -> list[str]:
    """For a summary, from a status."""
    names = [name.removeprefix("mean/") for name in metrics if name.startswith("mean/")]
    width = max(map(len, names), default=0)
    return [
        f"{name:<{width}}  {text.number(metrics[f'mean/{name}'])}"
        + (f" +/- {text.number(metrics[f'std/{name}'])}" if f"std/{name}" in metrics else "")
        for name in names
    ]


def _names(scores: Scores) -> list[str]:
    first = next(iter(scores.values()), {})
    return [name for name in first if all(name in fold for fold in scores.values())]
