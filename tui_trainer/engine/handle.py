"""What a callback may see and do."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tui_trainer.engine.images import store_image
from tui_trainer.run.commands import parse_command, parse_rate

if TYPE_CHECKING:
    from tui_trainer.engine.job import Job


class Run:
    """The run, as every method of a callback receives it."""

    def __init__(self, job: "Job") -> None:
        self._job = job

    @property
    def step(self) -> int:
        """The step under way, from 1. Between steps the last one, and 0 before the first."""
        return self._job.progress.step + self._job.stepping

    @property
    def epoch(self) -> int:
        """The epoch that `step` belongs to, from 1."""
        progress = self._job.progress
        return progress.epoch + 1 if self._job.stepping else progress.current_epoch

    @property
    def fresh(self) -> bool:
        """False if this launch continues from a checkpoint."""
        return self._job.fresh

    @property
    def model(self) -> nn.Module:
        """Neither compiled nor wrapped."""
        return self._job.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Not yet there in `setup`."""
        return self._job.optimization.optimizer

    @property
    def dataset(self) -> Any:
        """`data.train`, whole. Call `data_changed` after changing it."""
        return self._job.data.whole

    @property
    def device(self) -> torch.device:
        return self._job.hardware.device

    @property
    def run_dir(self) -> Path:
        return self._job.folder.path

    @property
    def rank(self) -> int:
        return self._job.ranks.rank

    @property
    def ranks(self) -> int:
        return self._job.ranks.size

    def log(self, name: str, value: Any) -> None:
        """Record a number under exactly this name, at the current step."""
        self._job.logged[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)

    def log_text(self, text: str) -> None:
        self._job.reporter.say(str(text))

    def log_image(self, name: str, image: Any) -> None:
        """HxW, CxHxW or HxWxC, as floats in 0..1 or as bytes."""
        if self._job.ranks.leads:
            try:
                self._job.reporter.emit(store_image(self._job.folder, name, self.step, image), self.step)
            except OSError as error:
                self._job.reporter.say(f"the image {name} was not saved: {error.strerror}", "warning")

    def data_changed(self) -> None:
        """Drops prefetched batches before the next step. A new length takes effect with the next pass."""
        self._job.data_is_stale = True

    def send(self, *words: str) -> None:
        """A command as `ctl` takes it, such as `send("lr", "0.5x")`. It is carried out after this step."""
        job, command = self._job, parse_command(words, "callback")
        if command.action != "lr" or words[1] == "undo":
            job.inbox.pending.append(command)
            return
        # After a crash or a rewind the callback sends this again, so it must be undone with the weights.
        number, is_factor = parse_rate(words[1])
        job.rate.scripted *= number if is_factor else number / job.rate.at(self.step + 1)
        job.reporter.answer(command, f"the rate is now {job.rate.at(self.step + 1):.3g}", step=self.step)
