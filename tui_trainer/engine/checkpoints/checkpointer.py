"""Decides when to save, and saves in the background, one checkpoint at a time."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tui_trainer.engine.checkpoints.content import capture, largest_forms, weights_are_finite
from tui_trainer.engine.checkpoints.file import Checkpoint, read_checkpoint
from tui_trainer.engine.checkpoints.retention import steps_to_keep
from tui_trainer.engine.checkpoints.spares import Spares
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.compute.openmp import release_own_threads
from tui_trainer.engine.control.steering import Steering
from tui_trainer.engine.job import Job
from tui_trainer.run.commands import Command

T = TypeVar("T")

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 60.0


class Keeper:
    """On ranks other than the leader it has no store, and does nothing."""

    def __init__(self, job: Job, store: Store | None, steering: Steering) -> None:
        self._job, self._store, self._steering = job, store, steering
        self._parameters = {name for name, _ in job.model.named_parameters(remove_duplicate=False)}
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._in_flight: Future[None] | None = None
        self._spares = Spares()
        self._reserving: Future[None] | None = None
        self._unsaved_best: Checkpoint | None = None
        self._last_try = time.monotonic()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.error: str | None = None  # of the last save
        self.unsaved = False  # the job has moved on since the last snapshot
        self.wanted = False
        self.paused_seconds = 0.0  # how long saving has held up training

    def save_if_due(self) -> None:
        minutes, waited = self._job.settings.checkpoint.every_minutes, time.monotonic() - self._last_try
        overdue = minutes is not None and self.unsaved and waited >= 60 * minutes
        if self.wanted or overdue or (self.error is not None and waited >= self._retry_seconds):
            self.save()
        elif self._reserving is None and self.unsaved and self._store is not None:
            # The optimizer has its state only now, after the first step.
            self._reserving = self._writer.submit(self._spares.reserve, largest_forms(self._job))
            self._writer.submit(release_own_threads)

    def save(self, asked_by: Command | None = None) -> None:
        """A save that someone asked for is pinned, and answered once it is on the disk."""
        self.wanted = self.unsaved = False
        if (store := self._store) is None:
            return
        began = time.perf_counter()
        self.wait()
        earlier = store.infos.get(self._job.progress.step)
        pinned = asked_by is not None or (earlier is not None and earlier.pinned)
        checkpoint = capture(self._job, self._steering.snapshot(), self._spares, pinned=pinned)
        self._last_try = time.monotonic()
        self._in_flight = self._writer.submit(self._write, store, checkpoint, asked_by)
        self.paused_seconds += time.perf_counter() - began

    def save_now(self) -> str | None:
        """Returns once the present state is on the disk, or with the reason why it is not."""
        self.wait()
        if self.unsaved or self.wanted or self.error is not None:
            self.save()
            self.wait()
        return self._job.ranks.share(lambda: self.error)

    def wait(self) -> None:
        if self._reserving is not None:
            self._reserving.exception()  # without spares a save is only slower
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.result()

    def with_store(self, use: Callable[[Store], T]) -> T:
        """The leader's result, on all ranks, with no save in flight."""
        self.wait()
        return self._job.ranks.share(lambda: use(self._store))  # type: ignore[arg-type]

    def read(self, step: int) -> Checkpoint:
        def newest_copy(_: Store) -> Checkpoint:
            held = self._unsaved_best
            return (
                held if held and held["step"] == step else read_checkpoint(self._job.folder.checkpoint(step))
            )

        return self.with_store(newest_copy)

    def went_back(self) -> None:
        """The job now equals a checkpoint on the disk."""
        self._unsaved_best, self._last_try = None, time.monotonic()
        self.wanted = self.unsaved = False

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, store: Store, checkpoint: Checkpoint, asked_by: Command | None) -> None:
        job, info, step = self._job, checkpoint["info"], checkpoint["step"]
        info["healthy"] = info["healthy"] and weights_are_finite(checkpoint["model"], self._parameters)
        release_own_threads()
        if info["best_step"] == step:
            self._unsaved_best = checkpoint
        try:
            job.reporter.sync()
            if self._unsaved_best is not None and self._unsaved_best is not checkpoint:
                store.write(self._unsaved_best)
                self._unsaved_best = None
            store.write(checkpoint)
            self._unsaved_best = None
            store.keep_only(
                steps_to_keep(store.infos.values(), job.settings.checkpoint, self._steering.rolled_back_to)
            )
        except OSError as error:
            self._retry_seconds = (
                min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS) if self.error else _FIRST_RETRY_SECONDS
            )
            self.error = error.strerror or str(error)
            job.reporter.alert(
                "save", f"checkpoints cannot be saved ({self.error}); training goes on and keeps trying"
            )
        else:
            if self.error is not None:
                job.reporter.say(f"saving works again: step {step} is on the disk")
            self.error = None
            job.reporter.alert("save", None)
        (self._spares.give_away if self._unsaved_best is checkpoint else self._spares.take_back)()
        if asked_by is not None:
            words = (
                f"saved {job.folder.checkpoint(step).name}"
                if self.error is None
                else f"not saved: {self.error}"
            )
            job.reporter.answer(asked_by, words, ok=self.error is None, step=step)
