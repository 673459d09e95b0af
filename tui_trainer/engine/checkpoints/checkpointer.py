"""Decides when to save, and saves in the background, one checkpoint at a time."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tui_trainer.config.errors import ConfigError
from tui_trainer.config.sections import CheckpointSettings
from tui_trainer.engine.checkpoints.file import Checkpoint
from tui_trainer.engine.checkpoints.snapshot import StagingPool, form_of
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.checkpoints.together import on_all_ranks, write_together
from tui_trainer.engine.compute.openmp import release_own_threads
from tui_trainer.engine.compute.shards import Piece, own_part
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.run.commands import Command

T = TypeVar("T")

_LONGEST_RETRY_SECONDS = 60


class Saveable(Protocol):
    """`JobState` is the one that training has."""

    parameters: set[str]  # the names of the model's

    @property
    def position(self) -> object: ...
    @property
    def is_milestone(self) -> bool: ...
    def capture(self, pool: StagingPool) -> Checkpoint: ...
    def bulk(self) -> Iterable[Tensor]: ...


@dataclass(eq=False)
class Checkpointer:
    env: Environment
    store: Store | None  # ranks other than the leader have none, and save only their shards
    state: Saveable
    settings: Callable[[], CheckpointSettings]  # as they are now

    def __post_init__(self) -> None:
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._in_flight: Future[None] | None = None
        # Those that write. On a CPU, a copy of their shards would take the memory that sharding has freed.
        self._team = self.env.ranks.second_line() if self.env.ranks.shards else Ranks()
        self._pool = StagingPool(borrows=self.env.ranks.shards and self.env.hardware.is_cpu)
        self._handed_over = threading.Event()  # what the pool has borrowed
        self._saves = self.store is not None or self.env.ranks.shards
        self._reserving: Future[None] | None = None
        self._unsaved_best: Checkpoint | None = None
        self._saved_position: object = None
        self._last_try = time.monotonic()
        self._failures = 0  # in a row
        self.error: str | None = None  # of the last save

    def save_if_due(self) -> None:
        if not self._saves:
            return
        minutes, waited = self.settings().every_minutes, time.monotonic() - self._last_try
        is_due = self.state.is_milestone or (minutes is not None and waited >= 60 * minutes)
        may_retry = self.error is not None and waited >= min(2**self._failures, _LONGEST_RETRY_SECONDS)
        is_due = (is_due and self._has_moved_on()) or may_retry
        if self.env.ranks.gather(is_due)[0] if self.env.ranks.shards else is_due:  # by the leader's clock
            self.save()
        elif self._reserving is None and self._has_moved_on():
            # The optimizer has its state only now, after the first step.
            forms = list(filter(None, map(form_of, self.state.bulk())))
            self._reserving = self._writer.submit(self._pool.reserve, forms)
            self._writer.submit(release_own_threads)

    def _has_moved_on(self) -> bool:
        return self.state.position != self._saved_position

    def save(self, asked_by: Command | None = None) -> None:
        """A save that someone asked for is pinned, and answered once it is on the disk."""
        if not self._saves:
            return
        with self.env.timer.timing("saving"):
            self.wait()
            self._saved_position = self.state.position
            checkpoint = self.state.capture(self._pool)
            earlier = None if self.store is None else self.store.infos.get(checkpoint["step"])
            checkpoint["info"]["pinned"] = asked_by is not None or (earlier is not None and earlier.pinned)
            self._last_try = time.monotonic()
            self._handed_over = handed_over = threading.Event()
            self._in_flight = self._writer.submit(self._write, checkpoint, asked_by)
            self._in_flight.add_done_callback(lambda _: handed_over.set())
            if self._pool.borrows:
                handed_over.wait()

    def save_now(self) -> str | None:
        """Returns once the present state is on the disk, or with the reason why it is not. For all ranks."""
        self._save_and_wait()
        return self.env.ranks.share(lambda: self.error)

    def save_before_failing(self, error: Exception) -> None:
        """The step before an evaluation is whole, so a fault in the evaluation need not cost an epoch."""
        if isinstance(error, ConfigError):  # all ranks meet it together
            self.save_now()
        elif not self.env.ranks.shards:  # a rank may have gone, and only with shards does a save need it
            self._save_and_wait()

    def _save_and_wait(self) -> None:
        self.wait()
        if self._has_moved_on() or self.error is not None:
            self.save()
            self.wait()

    def wait(self) -> None:
        if self._reserving is not None:
            self._reserving.exception()  # without the pool a save is only slower
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.result()

    def with_store(self, use: Callable[[Store], T]) -> T:
        """The leader's result, on all ranks, with no save in flight."""
        self.wait()
        return self.env.ranks.share(lambda: use(self.store))  # type: ignore[arg-type]

    def read(self, step: int) -> Checkpoint:
        self.wait()
        held = self._unsaved_best
        if self.env.ranks.shards and held and held["step"] == step:  # each rank has its own part
            return held
        return self.with_store(lambda store: held if held and held["step"] == step else store.read(step))

    def went_back(self) -> None:
        """The job now equals a checkpoint on the disk."""
        self._unsaved_best, self._last_try = None, time.monotonic()
        self._saved_position = self.state.position

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, checkpoint: Checkpoint, asked_by: Command | None) -> None:
        reporter, info, step = self.env.reporter, checkpoint["info"], checkpoint["step"]
        is_healthy = info["healthy"] and weights_are_finite(checkpoint["model"], self.state.parameters)
        info["healthy"] = all(self._team.gather(is_healthy))
        release_own_threads()
        if info["best_step"] == step and not self._pool.borrows:
            self._unsaved_best = checkpoint
        try:
            on_all_ranks(self._team, reporter.sync)
            if self._unsaved_best is not None and self._unsaved_best is not checkpoint:
                self._put(self._unsaved_best)
                self._unsaved_best = None
            self._put(checkpoint)
            self._unsaved_best = None
            on_all_ranks(self._team, lambda: self._thin_out(checkpoint))
        except OSError as error:
            self.error, self._failures = error.strerror or str(error), self._failures + 1
            alert = f"checkpoints cannot be saved ({self.error}); training goes on and keeps trying"
            reporter.alert("save", alert)
        else:
            if self.error is not None:
                reporter.say(f"saving works again: step {step} is on the disk")
            self.error, self._failures = None, 0
            reporter.alert("save", None)
        self._pool.release(reuse=self._unsaved_best is not checkpoint)
        if asked_by is not None:
            name = self.env.folder.checkpoint(step).name
            words = f"saved {name}" if self.error is None else f"not saved: {self.error}"
            reporter.answer(asked_by, words, ok=self.error is None, step=step)

    def _put(self, checkpoint: Checkpoint) -> None:
        if self.env.ranks.shards:
            write_together(self._team, self.store, checkpoint, self._handed_over.set)
        elif self.store is not None:
            self.store.write(checkpoint)

    def _thin_out(self, newest: Checkpoint) -> None:
        if self.store is not None:
            self.store.thin_out(self.settings(), newest["steered"]["rolled_back_to"])


def weights_are_finite(weights: Mapping[str, Any], parameters: Collection[str]) -> bool:
    """A buffer may be infinite by design, as a mask is."""
    for name, value in weights.items():
        tensor = value.rows if isinstance(value, Piece) else own_part(value)
        is_dense = isinstance(tensor, Tensor) and not tensor.is_sparse
        if is_dense and tensor.is_floating_point() and tensor.numel():
            ends = [float(end) for end in torch.aminmax(tensor.detach())]
            if any(map(math.isnan, ends)) or (name in parameters and any(map(math.isinf, ends))):
                return False
    return True
