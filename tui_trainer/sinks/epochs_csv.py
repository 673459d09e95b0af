"""`epochs.csv`: a row for each epoch of the surviving line."""

import csv
import io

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
        self._columns: dict[str, None] = {}
        self._is_current = False  # whether the file holds exactly `_rows`

    def handle(self, event: Event) -> None:
        if isinstance(event, Segment):
            kept = surviving_events(self._folder.journal, [EpochEnded], (event.parent, event.inherited))
            self._rows = [_row(ended) for ended in kept if isinstance(ended, EpochEnded)]
            self._is_current = False
        elif isinstance(event, EpochEnded):
            self._rows.append(_row(event))
            self._is_current &= self._rows[-1].keys() <= self._columns.keys()
        else:
            return
        try:
            self._write()
        except OSError:
            self._is_current = False  # a full disk has its own alert, and the next row tries again

    def _write(self) -> None:
        if not self._is_current:
            self._columns = dict.fromkeys(
                ["epoch", "step", "lr", *(name for row in self._rows for name in row)]
            )
        lines = io.StringIO()
        writer = csv.DictWriter(lines, self._columns, lineterminator="\n")
        if self._is_current:
            writer.writerow(self._rows[-1])
            with self._folder.epochs.open("ab") as file:
                file.write(lines.getvalue().encode(errors="backslashreplace"))
        else:
            writer.writerows([{name: csv_text(name) for name in self._columns}, *self._rows])
            write_whole(
                self._folder.epochs, lines.getvalue().encode(errors="backslashreplace"), durable=False
            )
            self._folder.keep(self._folder.epochs)
            self._is_current = True


def _row(event: EpochEnded) -> dict[str, float]:
    return event.values | {"epoch": event.epoch, "step": event.step}
