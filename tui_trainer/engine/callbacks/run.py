"""What a callback may see and do."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from tui_trainer.engine.callbacks.images import store_image
from tui_trainer.engine.data.sets import first_batch, make_feed
from tui_trainer.engine.evaluation.evaluator import evaluating
from tui_trainer.engine.forward import BatchResult, read_result
from tui_trainer.run.commands import parse_command, parse_rate

if TYPE_CHECKING:
    from tui_trainer.engine.job import Job

T = TypeVar("T")


class Run:
    """The run, as every method of a callback receives it."""

    def __init__(self, job: "Job") -> None:
        self._job = job
        self.callback_name = ""  # the receiving callback's key under `callbacks`
        self._split_length = len(job.data.whole) if job.data.train.dataset is not job.data.whole else None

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
        if not hasattr(self._job, "optimization"):
            raise self._job.config.error(
                f"callbacks.{self.callback_name}",
                "the optimizer is built after `setup`; use it from `start` on",
            )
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

    def gather(self, value: T) -> list[T]:
        """Each rank's value. All ranks must call it together, which rules out `after_batch`."""
        return self._job.ranks.gather(value)

    def example_batch(self) -> Any:
        """The training set's first batch, on the device. Training's position in the data stays."""
        return self._job.hardware.place_batch(first_batch(self._job.data.train))

    def batches(self, dataset: Any, passes: int = 1) -> Iterator[Any]:
        """A data set, shuffled and collated as in training, on the device. Each rank gets all of it."""
        train = self._job.data.train.loading
        loading = dataclasses.replace(
            train,
            key=f"callbacks.{self.callback_name}",
            batch_size=train.batch_size and train.batch_size * train.ranks,
            sampler=None,
            batch_sampler=None,
            rank=0,
            ranks=1,
        )
        with contextlib.closing(make_feed(dataset, loading, self.warn)) as feed:
            for _ in range(passes):
                for draw in iter(feed.draw, None):
                    yield self._job.hardware.place_batch(draw.batch)
                feed.next_pass()

    def evaluate(self, batch: Any) -> BatchResult:
        """One batch through the model and the loss, as in evaluation. Nothing is logged."""
        job = self._job
        context = job.context("val", 0)
        with evaluating(job.forward):
            return read_result(job.forward.forward(batch, context, job.model), batch, context)

    def log(self, name: str, value: Any) -> None:
        """Record a number under exactly this name, at the current step."""
        self._job.logged[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)

    def log_text(self, text: str) -> None:
        self._job.reporter.say(str(text))

    def warn(self, text: str) -> None:
        self._job.reporter.say(str(text), "warning")

    def log_image(self, name: str, image: Any) -> None:
        """HxW, CxHxW or HxWxC, as floats in 0..1 or as bytes."""
        if self._job.ranks.leads:
            try:
                self._job.reporter.emit(store_image(self._job.folder, name, self.step, image), self.step)
            except OSError as error:
                self.warn(f"the image {name} was not saved: {error.strerror}")

    def data_changed(self) -> None:
        """Drops prefetched batches before the next step. A new length takes effect with the next pass."""
        if self._split_length is not None and len(self.dataset) != self._split_length:
            raise self._job.config.error(
                f"callbacks.{self.callback_name}",
                "it changed the length of data.train, of which a share or a fold is held out by position. "
                "Give data.val a data set of its own",
            )
        self._job.data_is_stale = True

    def send(self, *words: str) -> None:
        """A command as `ctl` takes it, such as `send("lr", "0.5x")`. It is carried out after this step.

        With several ranks any one may send it, and it may take a step longer. `lr` must come from all.
        """
        job, command = self._job, parse_command(words, "callback")
        if command.action != "lr" or words[1] == "undo":
            job.inbox.post(command)
            return
        # After a crash or a rewind the callback sends this again, so it must be undone with the weights.
        job.inbox.expect_of_all(command)
        job.rate.script(*parse_rate(words[1]))
        job.reporter.answer(command, f"the rate is now {job.rate.at(self.step + 1):.3g}", step=self.step)
