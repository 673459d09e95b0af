"""Reports where the time goes."""

from tui_trainer.engine.checkpoints.checkpointer import Keeper
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.job import Job
from tui_trainer.run.events import Timing

_SECONDS_BETWEEN = 2.0


class Timer:
    def __init__(self, job: Job, keeper: Keeper, epochs: Epochs) -> None:
        self._job, self._keeper, self._epochs = job, keeper, epochs
        self._since: float | None = None
        self._data = 0.0

    def add(self, waited_for_data: float) -> None:
        """After each step."""
        now = self._job.progress.seconds
        self._data += waited_for_data
        if self._since is not None and 0 <= now - self._since < _SECONDS_BETWEEN:
            return
        evaluation, saving = self._epochs.evaluating_seconds, self._keeper.paused_seconds
        if self._since is not None and now > self._since:  # a rewind turns the clock back
            compute = max(0.0, now - self._since - self._data - evaluation - saving)
            self._job.reporter.emit(
                Timing(data=self._data, compute=compute, evaluation=evaluation, saving=saving)
            )
        self._since = now
        self._data = self._epochs.evaluating_seconds = self._keeper.paused_seconds = 0.0
