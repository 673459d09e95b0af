"""What the dashboard needs from the program around it, which alone may load torch."""

from pathlib import Path
from typing import Protocol

from tui_trainer.run.read.link import Link


class Host(Protocol):
    def launch(self, target: Path | None, *, fresh: bool = False) -> Link:
        """Train a config file, continue a run folder or a checkpoint file, or for None start the demo.

        May block for seconds, so call it from a worker thread, and only when no run is live in this
        process. A run that has ended for good, or is live elsewhere, comes back as an attached link.
        Raises `Refusal`. A refusal that needs torch comes later, as the state `failed` with exit code 2.
        """

    def detach_refusal(self) -> str | None:
        """Why the run in this process cannot go on once the shell is given back, if it cannot."""
