"""`epochs.csv`: a row for each epoch of the surviving line."""

import csv
import io
from collections.abc import Iterable, Mapping

from tui_trainer.run.events import EpochEnded, Event, Segment
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import surviving_events
from tui_trainer.run.read.history import csv_text
from tui_trainer.sinks.base import Sink


class EpochsCsv(Sink):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._rows: list[dict[str, float]] = []
        self._header: dict[str, str] = {}  # empty unless the file has all the rows so far

    def handle(self, event: Event) -> None:
        try:
            if isinstance(event, Segment):
                kept = surviving_events(self._folder.journal, [EpochEnded], (event.parent, event.inherited))
                self._rows = [_row(ended) for ended in kept]
                self._rewrite()
            elif isinstance(event, EpochEnded):
                self._append(_row(event))
        except OSError:
            self._header = {}  # a full disk has its own alert, and the next row tries again

    def _append(self, row: dict[str, float]) -> None:
        self._rows.append(row)
        if row.keys() <= self._header.keys():
            with self._folder.epochs.open("ab") as file:
                file.write(self._lines([row]))
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        names = ["epoch", "step", "lr", *(name for row in self._rows for name in row)]
        self._header = {name: csv_text(name) for name in names}
        write_whole(self._folder.epochs, self._lines([self._header, *self._rows]), durable=False)
        self._folder.keep(self._folder.epochs)

    def _lines(self, rows: Iterable[Mapping[str, object]]) -> bytes:
        csv.DictWriter(lines := io.StringIO(), self._header, lineterminator="\n").writerows(rows)
        return lines.getvalue().encode(errors="backslashreplace")


def _row(event: EpochEnded) -> dict[str, float]:
    return event.values | {"epoch": event.epoch, "step": event.step}
