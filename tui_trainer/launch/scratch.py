"""A job without a run: built in a temporary folder, in this process alone. Importing this loads torch."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from tui_trainer.config import Config
from tui_trainer.engine.build import Job, Setup, built_job
from tui_trainer.engine.checkpoints.file import Checkpoint
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.launch.builders import make_builder
from tui_trainer.run.events import Event
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.text import describe
from tui_trainer.run.write.reporter import Reporter


class Transcript(Reporter):
    """Keeps each step's figures in memory. `warn` hears of each warning at once."""

    def __init__(self, warn: Callable[[str], None] = lambda _: None) -> None:
        super().__init__()
        self.steps: dict[int, Mapping[str, float]] = {}
        self._warn = warn

    def emit(self, event: Event, step: int | None = None) -> None:
        if (told := describe(event)) is not None and told[0] != "info":
            self._warn(told[1])

    def log_step(
        self, step: int, epoch: int, samples: int, seconds: float, values: Mapping[str, float]
    ) -> None:
        self.steps[step] = values


@contextlib.contextmanager
def scratch_setup(
    config: Config, reporter: Reporter | None = None, source_copies: Path | None = None
) -> Iterator[Setup]:
    """`source_copies` is a run's `source` folder, for the user's files that are gone."""
    with tempfile.TemporaryDirectory(prefix="tui-trainer-", ignore_cleanup_errors=True) as directory:
        yield Setup(
            config=config,
            builder=make_builder(config, source_copies),
            folder=RunFolder(Path(directory)),
            reporter=reporter or Reporter(),
            ranks=Ranks(),
            launched=time.monotonic(),
        )


@contextlib.contextmanager
def scratch_job(
    config: Config,
    reporter: Reporter | None = None,
    *,
    checkpoint: Checkpoint | None = None,
    only: Collection[str] | None = None,
    source_copies: Path | None = None,
) -> Iterator[Job]:
    """Ready for its next step or an evaluation: at the start, or with the checkpoint's state.

    `only` names the parts to load, as `JobState.load` takes them.
    """
    with (
        scratch_setup(config, reporter, source_copies) as setup,
        built_job(setup, fresh=checkpoint is None) as job,
    ):
        if checkpoint is not None:
            job.state.load(checkpoint, only)
            job.overrides.reapply()
        job.hooks.start()
        yield job
