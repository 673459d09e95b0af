"""Turns what a script's processes tell into a run's events."""

import math
import threading
from typing import Any, Literal

from tui_trainer.launch.watched.ranks import Process
from tui_trainer.run import events
from tui_trainer.run.names import in_our_words
from tui_trainer.run.write.writer import RunWriter
from tui_trainer.watching.channel import Message

_OURS = ("train/loss", "lr", "grad_norm")
_MOST_NAMES = 10_000


class Recording:
    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._lock = writer, threading.RLock()
        self.step = 0
        self.source: Process | None = None  # the rank 0 that is recorded
        self.first_step = 0  # the steps of processes before it, as before a restart by torchrun
        self.monitor = ""
        self._seconds = self._first_seconds = 0.0
        self._names: set[str] = set()
        self._factors = [1.0]
        self._scores: dict[str, float] = {}  # of this step, and not yet in the journal
        self._losses, self._loss_count = 0.0, 0  # since the last scores
        self._best = math.inf
        self._in_a_row = 0
        self._unreported: dict[Literal["loss", "gradient"], int] = {}

    @property
    def plan(self) -> dict[str, Any]:
        return {} if self.source is None else self.source.plan

    def hear(self, process: Process, message: Message) -> None:
        kind, *arguments = message
        with self._lock:
            if kind == "log" and (process is self.source or process.rank is None):
                self._log(*arguments)
            elif kind == "hello" and process.rank == 0 and (self.source is None or self.source.is_gone):
                self.source, self.first_step, self._first_seconds = process, self.step, self._seconds
                self.steer([1.0])
            elif kind == "plan":
                process.plan |= arguments[0]
            elif process is self.source and kind == "factors":
                self.steer(*arguments)
            elif process is self.source and kind == "step":
                step, seconds, given = arguments
                values = {name: value for name, value in given.items() if value is not None}
                self._add_step(self.first_step + step, self._first_seconds + seconds, values)

    def steer(self, factors: list[float]) -> None:
        with self._lock:
            if factors != self._factors:
                self._factors = factors
                self._writer.emit(
                    events.Steered(
                        factors=factors, settings={}, rollbacks=0, rolled_back_to=None, epoch=0, settled=True
                    )
                )

    def catch_up(self) -> None:
        """Writes what was held back in case that more of its kind would follow."""
        with self._lock:
            self._report_non_finite()
            self._report_scores()

    def _add_step(self, step: int, seconds: float, values: dict[str, float]) -> None:
        writer, loss = self._writer, values.get("train/loss", 0.0)
        overflowed = values.pop("overflow", 0.0) and math.isfinite(loss)
        if overflowed:
            values.pop("grad_norm", None)
        is_finite = math.isfinite(loss) and math.isfinite(values.get("grad_norm", 0.0))
        if self._scores or (is_finite and self._unreported):
            self.catch_up()
        if not self.step:
            writer.emit(events.StateChanged(state="running"))
        self.step, self._seconds, writer.next_lr = step, seconds, values.get("lr")
        writer.log_step(step, 0, 0, seconds, values)
        self._in_a_row = 0 if is_finite else self._in_a_row + 1
        if overflowed:
            writer.emit(events.Skipped(cause="overflow", in_a_row=0))
        if not is_finite:
            cause: Literal["loss", "gradient"] = "gradient" if math.isfinite(loss) else "loss"
            self._unreported[cause] = self._unreported.get(cause, 0) + 1
            if self._in_a_row == 1:
                self._report_non_finite()
        elif "train/loss" in values:
            self._losses, self._loss_count = self._losses + loss, self._loss_count + 1

    def _log(self, step: int | None, given: dict[str, float]) -> None:
        values = {f"script/{name}" if name in _OURS else name: value for name, value in given.items()}
        if len(self._names) >= _MOST_NAMES and values.keys() - self._names:
            self._writer.alert(
                "names", f"the script logs over {_MOST_NAMES:,} names, and new ones are left out"
            )
            values = {name: value for name, value in values.items() if name in self._names}
        self._names.update(values)
        if step is not None and step > self.step and self.source is None:  # it trains by other means
            self._add_step(step, self._seconds, {})
        if step not in (None, self.step):
            self._writer.emit(self._evaluated(values), step)
            return
        scores = {name for name in values if in_our_words(name).startswith(("val/", "test/"))}
        self._scores |= {name: value for name, value in values.items() if name in scores}
        if others := {name: value for name, value in values.items() if name not in scores}:
            self._writer.add_to_step(others)

    def _evaluated(self, values: dict[str, float]) -> events.Evaluated:
        return events.Evaluated(epoch=0, seconds=self._seconds, cause="callback", values=values)

    def _report_scores(self) -> None:
        """They get a row in the table, where the lowest validation loss is the best."""
        scores, self._scores, writer = self._scores, {}, self._writer
        if not scores:
            return
        writer.emit(self._evaluated(scores))
        self.monitor = self.monitor or next((name for name in scores if in_our_words(name) == "val/loss"), "")
        if is_best := scores.get(self.monitor, math.inf) < self._best:
            self._best = scores[self.monitor]
            writer.emit(events.NewBest(epoch=0, name=self.monitor, value=self._best))
        trained = {"train/loss": self._losses / self._loss_count} if self._loss_count else {}
        self._losses, self._loss_count = 0.0, 0
        writer.emit(
            events.Scored(
                epoch=0,
                values=trained | scores,
                seconds=self._seconds,
                best=is_best,
                samples_per_second=None,
                tokens_per_second=None,
            )
        )

    def _report_non_finite(self) -> None:
        for cause, count in self._unreported.items():
            self._writer.emit(events.NonFinite(cause=cause, count=count, in_a_row=self._in_a_row))
        self._unreported = {}
