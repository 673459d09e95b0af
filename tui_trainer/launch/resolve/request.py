"""What was asked for, and what that turns out to mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tui_trainer import builtin
from tui_trainer.engine.origin import Origin
from tui_trainer.run.events import Level
from tui_trainer.run.files import FileLock
from tui_trainer.run.folder import Identity, RunFolder
from tui_trainer.run.status import Status

if TYPE_CHECKING:
    from tui_trainer.config import Config

DEMO = Path(builtin.__file__).with_name("demo.yaml")

Note = tuple[Level, str]


@dataclass(frozen=True)
class Request:
    sources: Sequence[Path | Mapping[str, Any]] = ()
    overrides: Sequence[str] = ()
    run_dir: Path | None = None
    resume: Path | None = None
    fresh: bool = False


@dataclass
class Claim:
    """A locked folder, and what to train in it."""

    folder: RunFolder
    lock: FileLock
    config: Config
    identity: Identity
    origin: Origin = field(default_factory=Origin)
    notes: list[Note] = field(default_factory=list)
    previous: Status | None = None  # None for a new run
    made: list[Path] = field(default_factory=list)  # directories, innermost first
    group: RunFolder | None = None  # the run that it is a member of


@dataclass
class Settled:
    """A run that has ended for good, or is live elsewhere: there is nothing to train."""

    folder: RunFolder
    status: Status
    notes: list[Note] = field(default_factory=list)
