"""A run's numbers as rows, and the steps that are missing among them after its journal was cut short."""

import csv
import heapq
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, TextIO

from tui_trainer.run.events import Evaluated, Event, Scalars, Segment
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, Lineage, surviving_events
from tui_trainer.run.read.reader import RunReader
from tui_trainer.run.status import Status, read_snapshot

Gap = tuple[int, int]  # the first and the last step

_STEP = attrgetter("step")


class Row(NamedTuple):
    step: int
    epoch: int
    name: str
    value: float


def values_by_step(event: Event) -> Iterator[tuple[int, float, dict[str, float]]]:
    """The numbers that an event holds, if any: each step, its time, and its values by name."""
    if isinstance(event, Evaluated) and event.values:
        yield event.step, event.time, dict(event.values)
    elif isinstance(event, Scalars):
        pace = (event.ended - event.started) / (event.step - event.first_step + 1)
        steps = event.steps or range(event.first_step, event.step + 1)
        for index, step in enumerate(steps):
            row = {name: column[index] for name, column in event.columns.items()}
            if values := {name: value for name, value in row.items() if value is not None}:
                yield step, event.time - (event.step - step) * pace, values


def history(run: Path | RunReader) -> Iterator[Row]:
    """Each step and name of the surviving line once, by step and then by name."""
    read = partial(JournalReader, run) if isinstance(run, Path) else run.events
    lineage = Lineage(event for event in read([Segment]) if isinstance(event, Segment))

    def rows_of(kind: type[Scalars | Evaluated]) -> Iterator[Row]:
        for event in read([kind]):
            if isinstance(event, kind) and lineage.survives(event.segment, event.seq):
                for step, _, values in values_by_step(event):
                    yield from (Row(step, event.epoch, name, value) for name, value in values.items())

    # A watched script may log for any step, and that is journalled as an evaluation.
    rows = heapq.merge(rows_of(Scalars), sorted(rows_of(Evaluated), key=_STEP), key=_STEP)
    for _, same_step in groupby(rows, key=_STEP):
        yield from sorted({row.name: row for row in same_step}.values())


def write_history(rows: Iterable[tuple[int, int | None, str, float]], file: TextIO) -> int:
    """Returns the number of rows."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(Row._fields)
    count = 0
    for step, epoch, name, value in rows:
        writer.writerow((step, epoch, csv_text(name), value))
        count += 1
    return count


def csv_text(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def gaps_in(line: Iterable[Event], last_step: int) -> list[Gap]:
    """`line` holds the surviving `Segment` and `Scalars` events of a run that has reached `last_step`."""
    gaps: list[Gap] = []
    reached = 0
    for event in line:
        if isinstance(event, Segment) and event.cause == "fork" and not reached:
            reached = event.step  # from a checkpoint that came without a journal
        elif isinstance(event, Scalars):
            if event.steps is None and event.first_step > reached + 1:
                gaps.append((reached + 1, event.first_step - 1))
            reached = event.step
    return [*gaps, (reached + 1, last_step)] if last_step > reached else gaps


def missing_steps(folder: RunFolder) -> list[Gap]:
    """It reads the journal only if that is shorter than its writer left it."""
    status = read_snapshot(folder) or Status()
    size = folder.journal.stat().st_size if folder.journal.exists() else 0
    if status.journal_bytes is not None and size >= status.journal_bytes:
        return status.missing_steps
    # On another host the journal of a run in motion lags behind its status.
    last_step = 0 if status.state == "running" else status.step
    line: Iterator[Event] = surviving_events(folder.journal, [Segment, Scalars])
    return gaps_in(line, max([last_step, *folder.checkpoint_steps()]))


def gap_warnings(folder: RunFolder) -> Iterator[str]:
    for run in folder.members() or [folder]:
        if gaps := missing_steps(run):
            yield describe_gaps(run, gaps)


def describe_gaps(folder: RunFolder, gaps: list[Gap]) -> str:
    steps = ", ".join(
        f"step {first}" if first == last else f"steps {first} to {last}" for first, last in gaps
    )
    return f"the journal {folder}/{folder.journal.name} was cut short: its history is missing {steps}"
