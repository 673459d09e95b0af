"""A few steps of the real loop with a save half-way, and the second half again from that checkpoint."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from tui_trainer.engine.build import Job, Setup
from tui_trainer.engine.checkpoints.file import read_checkpoint
from tui_trainer.engine.parallel.ranks import Ranks, Wrapper
from tui_trainer.engine.start import Start
from tui_trainer.engine.training import make_loop, open_store, train
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.scratch import Transcript
from tui_trainer.nested import digest
from tui_trainer.run import text
from tui_trainer.run.commands import Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import Ending

_USUAL_STEPS = 20
_FEWEST_STEPS = 4
_PATIENCE_SECONDS = 10.0  # a slow job takes fewer steps

_OWN_STATE = "give it state_dict and load_state_dict"


@dataclasses.dataclass
class _Witness(Ranks):
    """Shows each training batch to `see` on its way to the model."""

    see: Callable[[Any, int], None]

    def wrap(self, module: nn.Module) -> Wrapper:
        see = self.see

        class Witnessed(Wrapper):
            def __call__(self, batch: Any, context: Any) -> Any:
                see(batch, context.step)
                return super().__call__(batch, context)

        return Witnessed(module)

    def averaging(self, module: nn.Module) -> Wrapper:
        return self.wrap(module)


class Rehearsal(Transcript):
    """One launch, which saves half-way and quits after `steps`. With `saved_at`, it is the one resumed."""

    def __init__(
        self, setup: Setup, warn: Callable[[str], None], steps: int | None, saved_at: int = 0
    ) -> None:
        super().__init__(functools.cache(warn))  # once each, over both launches
        self._patient, self._last, self._saved_at = steps is not None, steps or _USUAL_STEPS, saved_at
        self.steps: dict[int, Mapping[str, float]] = {}
        self._clock: list[float] = []
        self._batches: dict[int, list[str]] = defaultdict(list)  # digests, by step
        self._on_gpu = False
        builder = make_builder(setup.config)  # of its own, since a builder holds on to what it has built
        self.setup = dataclasses.replace(setup, builder=builder, reporter=self, ranks=_Witness(self._see))

    def train(self, job: Job) -> Ending:
        """`job` is built on `setup`."""
        self._last = min(self._last, job.planner.plan(job.settings).total_steps or self._last)
        self._on_gpu = job.env.hardware.device.type != "cpu"
        loop = make_loop(job, open_store(self.setup))
        with contextlib.closing(loop.checkpointer):
            loop.timeline.begin()
            ending = loop.run()
        self._last = job.progress.step
        job.env.inbox.pending.clear()
        return ending

    def log_step(
        self,
        step: int,
        epoch: int,
        samples: int,
        seconds: float,
        values: Mapping[str, float],
        tokens: float = 0,
    ) -> None:
        self.steps[step] = values
        self._clock.append(seconds)
        is_slow = not self._patient and seconds - self._clock[0] > _PATIENCE_SECONDS / 2
        if not self._saved_at and is_slow and 2 * step >= _FEWEST_STEPS:
            self._last = min(self._last, 2 * step)
        if not self._saved_at and step == self._last // 2:
            self._saved_at = step
            self.commands.put(Command("save", source="check"))
        if step == self._last:
            self.commands.put(Command("quit", source="check"))

    def _see(self, batch: Any, step: int) -> None:
        if 0 < self._saved_at < step:  # the earlier steps are left alone, to be timed
            self._batches[step].append(digest(batch))

    def step_seconds(self) -> float | None:
        """Of a typical step in the loop, loading included. The first pays for warming up."""
        gaps = [
            later - earlier for earlier, later in itertools.pairwise(self._clock[: max(2, self._saved_at)])
        ]
        return statistics.median(gaps) if gaps else None

    def resume(self) -> list[str]:
        folder, first, last = self.setup.folder, self._saved_at, self._last
        if not 0 < first < last:
            return [f"not tested: the run ended after {text.plural(last, 'step')}"]
        weights, size = _weights_digest(folder), text.size(folder.checkpoint(first).stat().st_size)
        again = Rehearsal(self.setup, self.warn, last, first)
        self.setup = again.setup
        gc.collect()  # a GPU may not have room for the first job too
        train(again.setup, Start(folder.checkpoint(first)), lambda: None)

        for step in range(first + 1, last + 1):
            if again._batches[step] != self._batches[step]:
                return [
                    f"NOT EXACT: after a resume at step {first}, step {step} got other samples",
                    f"If the data set keeps a generator or a counter of its own, {_OWN_STATE}.",
                    "Or draw from the global generators of torch, NumPy and Python, which the trainer seeds.",
                ]
            if name := _first_difference(self.steps[step], again.steps.get(step, {})):
                return self._other_results(f"step {step} got the same samples, but gave another {name}")
        if weights != _weights_digest(folder):
            return self._other_results(f"step {last} ended with other weights")
        return [
            f"exact: resumed at step {first}, it has the same samples, figures and weights up to step {last}",
            f"a checkpoint takes {size}",
        ]

    def _other_results(self, finding: str) -> list[str]:
        may_vary = self._on_gpu and not self.setup.config.settings.deterministic
        return [
            f"NOT EXACT: after a resume at step {self._saved_at}, {finding}",
            *(["On a GPU, first try deterministic=true."] if may_vary else []),
            "Look for a counter, a generator or a running value that no checkpoint holds. In a module,",
            f"make it a buffer; in a step, a loss or a callback, {_OWN_STATE}.",
        ]


def _weights_digest(folder: RunFolder) -> str:
    checkpoint = read_checkpoint(folder.checkpoint(max(folder.checkpoint_steps())))
    return digest([checkpoint["model"], checkpoint["models"]])


def _first_difference(one: Mapping[str, float], other: Mapping[str, float]) -> str | None:
    """Among the trainer's own figures: the user's may be timings. As text, NaN equals NaN."""
    names = ("train/loss", "grad_norm", "lr")
    return next((name for name in names if repr(one.get(name)) != repr(other.get(name))), None)
