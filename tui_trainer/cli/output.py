"""Prints for people. Users' text cannot act on the terminal, and no locale makes printing fail."""

import contextlib
import sys
from collections.abc import Sequence
from typing import TextIO

from rich.cells import cell_len, set_cell_size

from tui_trainer.run.text import printable


def show(text: str) -> None:
    _write(sys.stdout, text)


def complain(text: str) -> None:
    _write(sys.stderr, text)


def table(rows: Sequence[Sequence[str]], right: int | None = None) -> list[str]:
    """Lines of aligned columns. `right` is a column of numbers."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if index == right else set_cell_size(cell, width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _write(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        encoding = stream.encoding or "utf-8"
        with contextlib.suppress(OSError):  # a terminal that hung up, or `| head`
            print(
                printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
            )
