"""`trials.csv`, `ranking.csv` and the link `best`."""

import contextlib
import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from tui_trainer.config.values import read_number
from tui_trainer.run.files import link_whole, write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import SEED
from tui_trainer.run.read.history import csv_text
from tui_trainer.run.read.sweep import Sweep


def write_tables(folder: RunFolder, sweep: Sweep) -> None:
    _write(
        folder.table("trial"),
        ["trial", "state", "step", "best", *sweep.keys, "cause"],
        (
            [one.number, one.state, one.step, one.score, *one.values.values(), one.cause]
            for one in sweep.trials
        ),
    )
    _write(
        folder.ranking,
        [*(key for key in sweep.keys if key != SEED), "mean", "std", "runs"],
        ([*one.values.values(), one.mean, one.std, len(one.trials)] for one in sweep.ranking),
    )
    with contextlib.suppress(OSError):  # a file system without links
        if sweep.best is None:
            (folder.path / "best").unlink(missing_ok=True)
        else:
            link_whole(folder.path / "best", sweep.best.folder.path)


def _write(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(table := io.StringIO(), lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(
            csv_text(one) if isinstance(one, str) and read_number(one) is None else one for one in row
        )
    write_whole(file, table.getvalue().encode(errors="backslashreplace"), durable=False)
