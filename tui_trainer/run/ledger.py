"""`.sweep.json`: what a sweep tries, and what was decided about its trials. Their folders hold the rest.

All the commands that share a sweep, on whichever host, agree through this file.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from tui_trainer.run import strict_json
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Mode
from tui_trainer.run.files import FileLock, write_whole
from tui_trainer.run.folder import FORMAT, RunFolder, read_versioned

SEED = "seed"  # the key whose values are repeats of one setting

Values = dict[str, str]  # by swept key, each as the text of an override


class Goal(NamedTuple):
    name: str
    mode: Mode


class Axis(Struct, frozen=True, omit_defaults=True):
    """A swept key has either choices or a range."""

    choices: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    log: bool = False


class Entry(Struct, omit_defaults=True):
    """A trial. Its number is its place in the list, from 1."""

    values: Values
    verdict: Literal["pruned", "dropped"] | None = None
    cause: str = ""
    rungs: list[float] = []  # its best score at each point where pruning looks


class Ledger(Struct, kw_only=True):
    format: int = FORMAT
    axes: dict[str, Axis]
    total: int  # trials; a search adds them to the list one setting at a time
    prune: bool
    goal: Goal | None = None  # the first trial to be built tells it
    trials: list[Entry] = []
    orders: list[Command] = []  # for every command that is at work when one is added


def setting_of(values: Values) -> Values:
    return {key: value for key, value in values.items() if key != SEED}


def in_words(values: Values) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def read_ledger(folder: RunFolder) -> Ledger:
    return read_versioned(folder.ledger, Ledger)


def write_ledger(folder: RunFolder, ledger: Ledger) -> None:
    write_whole(folder.ledger, strict_json.encode(ledger) + b"\n")
    folder.keep(folder.ledger)


@contextlib.contextmanager
def editing(folder: RunFolder) -> Iterator[Ledger]:
    with taking_turns(folder.path):
        ledger = read_ledger(folder)
        before = strict_json.encode(ledger)
        yield ledger
        if strict_json.encode(ledger) != before:
            write_ledger(folder, ledger)


def taking_turns(directory: Path) -> contextlib.AbstractContextManager[bool]:
    return FileLock(directory / ".sweep-lock").held(math.inf)  # NFS cannot lock a directory
