"""`memory.split`: how many pieces a batch is cut into, and more of them when memory runs out."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import nn

from tui_trainer.config.schema import Settings
from tui_trainer.engine.data.cutting import cut, samples_in
from tui_trainer.engine.data.feed import Draw
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.forward import Again
from tui_trainer.engine.progress import Progress
from tui_trainer.errors import is_out_of_memory
from tui_trainer.nested import copied
from tui_trainer.run import text
from tui_trainer.run.events import Split

T = TypeVar("T")


class Splitter:
    def __init__(self, env: Environment, split: int | str, model: nn.Module, progress: Progress) -> None:
        self._env, self._progress, self.is_auto = env, progress, split == "auto"
        # Each holds from its step on. So a resume from before it repeats the steps in between as they were.
        self.splits = [Split(0, split)] if isinstance(split, int) and split > 1 else []
        self.on_change: Callable[[], None] = lambda: None
        norms = [layer for layer in model.modules() if hasattr(layer, "running_mean")]
        self._warns = any("BatchNorm" in kind.__name__ for layer in norms for kind in type(layer).__mro__)
        self._least = 2 if any(isinstance(layer, nn.BatchNorm1d) for layer in norms) else 1  # it refuses one
        self._most = 1  # pieces that the batch at hand could make
        self._has_cut = False

    def pieces(self, *, training: bool = True) -> int:
        """An evaluation has at least as many as training, which never follows the evaluations."""
        if not self.splits:
            return 1
        step = self._progress.current_step
        begun = (one for one in self.splits if one.step <= step and (one.training or not training))
        return max((one.pieces for one in begun), default=1)

    def cut(self, draw: Draw, pieces: int, *, training: bool = True) -> Sequence[Draw]:
        if pieces == 1 and not self.is_auto:
            return (draw,)
        self._most = max(1, samples_in(draw) // (self._least if training else 1))
        if not self._has_cut and self._most > 1:
            # A refusal comes now, and not when memory runs out.
            self._has_cut = bool(cut(draw, 2, functools.cache(self._warn_of_number)))
        draws = cut(draw, min(pieces, self._most)) if min(pieces, self._most) > 1 else [draw]
        if self._warns and training and len(draws) > 1:
            self._warns = False
            seen = text.plural(samples_in(draws[0]), "sample")
            self._env.warn(f"BatchNorm now sees {seen} at a time, not the batch's {samples_in(draw)}")
        if self.is_auto:  # the user's code may change a batch in place, and then fail
            draws = [one._replace(batch=copied(one.batch)) for one in draws]
        if self._env.ranks.size > 1:  # each pass may be a collective
            draws += [draws[0]._replace(padding=True)] * (pieces - len(draws))
        return draws

    def _warn_of_number(self, path: str) -> None:
        self._env.warn(
            f"each piece of a split batch gets {path} as it is, so it must not count samples or tokens"
        )

    def attempt(self, work: Callable[[], T], *, training: bool = True) -> T:
        """On all ranks. With `auto`, if one runs out of memory, all split further and raise `Again`."""
        if not self.is_auto:
            return work()
        pieces, ranks = self.pieces(training=training), self._env.ranks
        try:
            result = work()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if False in ranks.gather(pieces < self._most):
                raise
        else:
            has_room: list[bool | None] = ranks.gather(None)
            if False in has_room:
                raise MemoryError(f"rank {has_room.index(False)} has no room for its smallest piece")
            if True not in has_room:
                return result
        gc.collect()  # the failed pass's tensors may lie in cycles
        step = self._progress.current_step
        self.splits = [*self.splits, Split(step, 2 * pieces, training)]
        self.on_change()
        batches = "batches" if training else "evaluation batches"
        self._env.warn(
            f"out of memory at step {step}: {batches} are cut into {2 * pieces} pieces from here on"
        )
        raise Again


def remedies(settings: Settings) -> str:
    """For a run that has run out of memory."""
    memory, is_sharded = settings.memory, settings.distributed.shard is not None
    more = "a higher memory.split" if is_sharded or settings.turns else "memory.split=auto"
    keys = {
        more: memory.split != "auto",
        "memory.recompute": memory.recompute is None,
        "precision=bf16 in a new run": settings.precision in ("fp32", "fp64"),
        "distributed.shard over several devices": not is_sharded and not settings.turns,
    }
    start = "the smallest piece of a batch does not fit. " if memory.split == "auto" else ""
    return (
        f"{start}What would help: {', '.join(key for key, helps in keys.items() if helps) or 'more devices'}"
    )
