"""A few steps of the real loop with a save half-way, and the second half again from that checkpoint."""

import contextlib
import dataclasses
import gc
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from tui_trainer.engine.build import Job, Site
from tui_trainer.engine.checkpoints.file import read_checkpoint
from tui_trainer.engine.origin import Origin
from tui_trainer.engine.parallel.ranks import Ranks, Wrapper
from tui_trainer.engine.training import make_loop, open_store, train
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.scratch import Transcript
from tui_trainer.nested import digest
from tui_trainer.run import text
from tui_trainer.run.commands import Command
from tui_trainer.run.outcome import Ending

_USUAL_STEPS = 20
_FEWEST_STEPS = 4
_PATIENCE_SECONDS = 10.0  # a slow job takes fewer steps

_OWN_STATE = "give it state_dict and load_state_dict"


class _Witness(Ranks):
    """Sees each training batch on its way to the model."""

    def __init__(self) -> None:
        self.batches: dict[int, list[str]] = defaultdict(list)  # digests, by step
        self.after_step: float = float("inf")  # the earlier steps are left alone, to be timed

    def wrap(self, module: nn.Module) -> Wrapper:
        witness = self

        class Witnessed(Wrapper):
            def __call__(self, batch: Any, context: Any) -> Any:
                if context.step > witness.after_step:
                    witness.batches[context.step].append(digest(batch))
                return super().__call__(batch, context)

        return Witnessed(module)


class _Prompter(Transcript):
    """Calls `after_step` with the step and the seconds of training so far."""

    def __init__(self, warn: Callable[[str], None], after_step: Callable[[int, float], None]) -> None:
        super().__init__(warn)
        self._after_step = after_step

    def log_step(
        self, step: int, epoch: int, samples: int, seconds: float, values: Mapping[str, float]
    ) -> None:
        super().log_step(step, epoch, samples, seconds, values)
        self._after_step(step, seconds)


class Rehearsal:
    def __init__(self, site: Site, warn: Callable[[str], None], steps: int | None) -> None:
        self._warned: set[str] = set()
        self._warn = warn
        self._patient = steps is not None
        self._last_step = steps or _USUAL_STEPS
        self._saved_at: int | None = None
        self._clock: list[float] = []
        self._first, self._first_batches = _Prompter(self._warn_once, self._lead), _Witness()
        self.site = _relaunched(site, self._first, self._first_batches)
        self._on_gpu = False

    @property
    def steps(self) -> Mapping[int, Mapping[str, float]]:
        return self._first.steps

    def train(self, job: Job) -> Ending:
        """`job` is built on `site`."""
        self._last_step = min(self._last_step, job.planner.plan(job.settings).total_steps or self._last_step)
        self._on_gpu = job.env.hardware.device.type != "cpu"
        loop = make_loop(job, open_store(self.site))
        with contextlib.closing(loop.checkpointer):
            loop.timeline.begin()
            ending = loop.run()
        self._last_step = job.progress.step
        job.env.inbox.pending.clear()
        return ending

    def step_seconds(self) -> float | None:
        """Of a typical step in the loop, loading included. The first pays for warming up."""
        clock = self._clock[: max(2, self._saved_at or 0)]
        gaps = [later - earlier for earlier, later in itertools.pairwise(clock)]
        return statistics.median(gaps) if gaps else None

    def resume(self) -> list[str]:
        folder, first, last = self.site.folder, self._saved_at, self._last_step
        if first is None or first >= last:
            return [f"not tested: the run ended after {text.plural(last, 'step')}"]
        weights, size = self._weights_digest(), text.size(folder.checkpoint(first).stat().st_size)

        def quit_at_last(step: int, _: float) -> None:
            if step == last:
                second.commands.put(Command("quit", source="check"))

        second, batches = _Prompter(self._warn_once, quit_at_last), _Witness()
        batches.after_step = first
        self.site = _relaunched(self.site, second, batches)
        gc.collect()  # a GPU may not have room for the first job too
        train(self.site, Origin(folder.checkpoint(first)), lambda: None)

        for step in range(first + 1, last + 1):
            if batches.batches[step] != self._first_batches.batches[step]:
                return _not_exact(
                    f"after a resume at step {first}, step {step} got other samples",
                    f"If the data set keeps a generator or a counter of its own, {_OWN_STATE}.",
                    "Or draw from the global generators of torch, NumPy and Python, which the trainer seeds.",
                )
            if name := _first_difference(self.steps[step], second.steps.get(step, {})):
                return self._other_results(f"step {step} got the same samples, but gave another {name}")
        if weights != self._weights_digest():
            return self._other_results(f"step {last} ended with other weights")
        return [
            f"exact: resumed at step {first}, it has the same samples, figures and weights up to step {last}",
            f"a checkpoint takes {size}",
        ]

    def _other_results(self, finding: str) -> list[str]:
        kernels = ["On a GPU, first try deterministic=true."]
        return _not_exact(
            f"after a resume at step {self._saved_at}, {finding}",
            *(kernels if self._on_gpu and not self.site.config.settings.deterministic else []),
            "Look for a counter, a generator or a running value that no checkpoint holds. In a module,",
            f"make it a buffer; in a step, a loss or a callback, {_OWN_STATE}.",
        )

    def _lead(self, step: int, seconds: float) -> None:
        self._clock.append(seconds)
        is_slow = not self._patient and seconds - self._clock[0] > _PATIENCE_SECONDS / 2
        if self._saved_at is None and is_slow and 2 * step >= _FEWEST_STEPS:
            self._last_step = min(self._last_step, 2 * step)
        if step == self._last_step // 2:
            self._saved_at = self._first_batches.after_step = step
            self._first.commands.put(Command("save", source="check"))
        if step == self._last_step:
            self._first.commands.put(Command("quit", source="check"))

    def _weights_digest(self) -> str:
        folder = self.site.folder
        checkpoint = read_checkpoint(folder.checkpoint(max(folder.checkpoint_steps())))
        return digest([checkpoint["model"], checkpoint["models"]])

    def _warn_once(self, words: str) -> None:
        if words not in self._warned:
            self._warned.add(words)
            self._warn(words)


def _relaunched(site: Site, reporter: Transcript, ranks: Ranks) -> Site:
    """With a builder of its own, since a builder holds on to what it has built."""
    return dataclasses.replace(site, builder=make_builder(site.config), reporter=reporter, ranks=ranks)


def _not_exact(finding: str, *advice: str) -> list[str]:
    return [f"NOT EXACT: {finding}", *advice]


def _first_difference(one: Mapping[str, float], other: Mapping[str, float]) -> str | None:
    """Among the trainer's own figures: the user's may be timings. As text, NaN equals NaN."""
    names = ("train/loss", "grad_norm", "lr")
    return next((name for name in names if repr(one.get(name)) != repr(other.get(name))), None)
