"""A run's numbers as rows, for export."""

import csv
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TextIO

from tui_trainer.run.events import Evaluated, Event, Scalars
from tui_trainer.run.read.lineage import surviving_events
from tui_trainer.run.read.reader import RunReader


class Row(NamedTuple):
    step: int
    epoch: int
    name: str
    value: float


def rows_of(event: Event) -> Iterator[Row]:
    if isinstance(event, Scalars):
        for index, step in enumerate(event.row_steps):
            for name, column in event.columns.items():
                if (value := column[index]) is not None:
                    yield Row(step, event.epoch, name, value)
    elif isinstance(event, Evaluated):
        for name, value in event.values.items():
            yield Row(event.step, event.epoch, name, value)


def history(run: Path | RunReader) -> Iterator[Row]:
    """Each step and name of the surviving line once, by step and then by name."""
    events = surviving_events(run, [Scalars, Evaluated])
    rows = (row for event in events for row in rows_of(event))
    for _, same_step in groupby(rows, key=lambda row: row.step):
        yield from sorted({row.name: row for row in same_step}.values())


def write_history(run: Path | RunReader, file: TextIO) -> int:
    """Returns the number of rows."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(Row._fields)
    count = 0
    for step, epoch, name, value in history(run):
        writer.writerow((step, epoch, csv_text(name), value))
        count += 1
    return count


def csv_text(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
