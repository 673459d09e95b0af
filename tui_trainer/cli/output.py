"""Prints for people. Users' text cannot act on the terminal, and no locale makes printing fail."""

import contextlib
import sys
import time
from collections.abc import Generator, Iterable, Sequence
from typing import TextIO, TypeVar

from rich.cells import cell_len, set_cell_size

from tui_trainer.run.text import printable

T = TypeVar("T")
_REDRAW_SECONDS = 0.1


def show(text: str) -> None:
    _write(sys.stdout, text)


def complain(text: str) -> None:
    _write(sys.stderr, text)


def one_line(text: str) -> str:
    return " ".join(printable(text).split("\n"))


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


def tracked(items: Iterable[T], title: str, total: int | None) -> Generator[T, None, None]:
    """With a progress bar on a terminal. It has no thread, which loader workers would be forked beside."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, drawn = Console(stderr=True), 0.0
    if not console.is_terminal:
        yield from items
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(title, total=total)
        for item in items:
            yield item
            bar.advance(task)
            if (now := time.monotonic()) - drawn > _REDRAW_SECONDS:
                drawn = now
                bar.refresh()


def _write(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        encoding = stream.encoding or "utf-8"
        with contextlib.suppress(OSError):  # a terminal that hung up, or `| head`
            print(
                printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
            )
