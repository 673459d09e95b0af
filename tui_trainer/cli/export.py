"""`export`: a run's history in a file of its own."""

import io
from pathlib import Path

from tui_trainer.cli.output import show
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.files import replacing
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.history import write_history


def export_command(run: Path, file: Path) -> int:
    folder, file = RunFolder.existing(run), file.expanduser()
    folder.read_identity()  # refuses a newer format
    if file.suffix.lower() != ".csv":
        raise Refusal(f"{file} must end in .csv")
    if file.resolve() == folder.epochs.resolve():
        raise Refusal(f"{file} is one of the run's own files")
    try:
        with replacing(file) as raw:
            lines = io.TextIOWrapper(raw, encoding="utf-8", newline="")
            rows = write_history(folder.journal, lines)
            lines.detach()
    except OSError as error:
        raise Refusal(f"cannot write {file}: {error.strerror}") from None
    show(f"wrote {text.plural(rows, 'row')} to {file}")
    return 0
