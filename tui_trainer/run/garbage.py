"""Keeps Python's garbage collector from holding up the engine and the dashboard."""

import contextlib
import gc
from collections.abc import Iterator

_USUAL = gc.get_threshold()
_OBJECTS_WHILE_STARTING = 200_000


def collect_rarely() -> None:
    """For a command's start: imports make no garbage, and looking for some is a tenth of their time."""
    gc.set_threshold(_OBJECTS_WHILE_STARTING, *_USUAL[1:])


def collect_as_usual() -> None:
    """Before anything trains, since a cycle may hold a GPU's memory."""
    if gc.get_threshold()[0] == _OBJECTS_WHILE_STARTING:
        gc.set_threshold(*_USUAL)


@contextlib.contextmanager
def ignoring_what_exists() -> Iterator[None]:
    """With torch loaded, a full collection stops all threads for a fifth of a second."""
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
