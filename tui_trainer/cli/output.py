"""Prints for people. Users' text cannot act on the terminal, and no locale makes printing fail."""

import contextlib
import sys
from typing import TextIO

from tui_trainer.run.text import printable


def show(text: str) -> None:
    _write(sys.stdout, text)


def complain(text: str) -> None:
    _write(sys.stderr, text)


def _write(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        encoding = stream.encoding or "utf-8"
        with contextlib.suppress(OSError):  # a terminal that hung up, or `| head`
            print(
                printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
            )
