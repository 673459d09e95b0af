"""A save by all ranks at once, each on its writing thread. They all succeed, or all get the same error."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tui_trainer.engine.checkpoints import pieces
from tui_trainer.engine.checkpoints.file import Checkpoint, write_tensors
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.parallel.ranks import Ranks

T = TypeVar("T")


def on_all_ranks(team: Ranks, action: Callable[[], T]) -> list[T]:
    """Each rank's result. One rank's OSError is raised on all."""
    try:
        outcome: Any = action()
    except OSError as error:
        outcome = error
    outcomes = team.gather(outcome)
    for one in outcomes:
        if isinstance(one, OSError):
            raise one
    return outcomes


def write_together(
    team: Ranks, store: Store | None, checkpoint: Checkpoint, handed_over: Callable[[], None]
) -> None:
    """`handed_over` is called once this rank's tensors are needed no more, before the disk has them."""
    rest, rows = pieces.taken_apart(checkpoint)

    def directory() -> Path:
        assert store is not None
        return pieces.directory_of(store.folder.checkpoint(checkpoint["step"]))

    def make_place() -> tuple[Path, str] | None:
        if store is None:
            return None
        store.folder.checkpoints.mkdir(exist_ok=True)
        directory().mkdir(exist_ok=True)
        return directory(), uuid.uuid4().hex[:8]

    place = on_all_ranks(team, make_place)[0]
    assert place is not None
    names = [f"rank-{rank}-{place[1]}.pt" for rank in range(team.size)]

    def write_own() -> None:
        write_tensors(file := place[0] / names[team.rank], rows, durable=False)
        handed_over()
        _flush(file)

    def commit() -> None:
        if store is not None:  # the folder may have been moved meanwhile, or deleted with the shards
            store.write(rest | {"shards": {name: (directory() / name).stat().st_size for name in names}})

    try:
        on_all_ranks(team, write_own)
    except OSError:
        (place[0] / names[team.rank]).unlink(missing_ok=True)  # a full disk needs the room for the next try
        raise
    on_all_ranks(team, commit)


def _flush(file: Path) -> None:
    for path in (file, file.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if path is file:  # some network file systems cannot do it for a directory
                raise
        finally:
            os.close(descriptor)
