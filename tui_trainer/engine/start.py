"""Where a launch begins. Nothing here loads torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tui_trainer.run.events import Evaluated, Steered


@dataclass(frozen=True)
class Script:
    """The surviving line of a run, to replay. The settings in its cues lie on top of the replay's config."""

    cues: list[Steered | Evaluated]
    last_step: int
    last_epoch: int  # completed
    last_action: Literal["stop", "quit"]


@dataclass(frozen=True)
class Start:
    """By default the folder's newest checkpoint, or else the start."""

    checkpoint: Path | None = None
    fork: bool = False  # the checkpoint is another run's
    afresh: bool = False  # begin as a new run does: it failed at step 0, so its config may be any other
    healthy: bool = False  # pass over checkpoints from a time of trouble
    tolerated: frozenset[str] = frozenset()  # keys that may differ from the checkpoint's, though fixed
    script: Script | None = None
