"""Scores models on evaluation sets. It changes nothing that training depends on."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from tui_trainer.engine.checkpoints.file import write_tensors
from tui_trainer.engine.checkpoints.snapshot import snapshot
from tui_trainer.engine.compute.modes import evaluating
from tui_trainer.engine.data.feed import Draw, Feed
from tui_trainer.engine.data.sets import Data
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.evaluation.metrics import Metrics, StatefulTally
from tui_trainer.engine.evaluation.totals import Pending, Totals, combined
from tui_trainer.engine.forward import Again, BatchResult, Context, detached
from tui_trainer.engine.optim.learner import Learner, at_eval_point
from tui_trainer.engine.splitting import Splitter
from tui_trainer.engine.task import Task
from tui_trainer.errors import Refusal
from tui_trainer.nested import read_numbers
from tui_trainer.run.events import Confusion

_MOST_CLASSES_DRAWN = 200


class _Pass(NamedTuple):
    """One model's over one set. The device is read only when all passes are done."""

    prefix: str
    pending: Pending
    stateful: dict[str, float]


@dataclass(eq=False)
class Evaluator:
    env: Environment
    task: Task
    learners: list[Learner]
    splitter: Splitter
    data: Data
    metrics: Metrics
    further_models: Callable[[], Mapping[str, nn.Module]]  # the callbacks'
    after_batch: Callable[[Any, BatchResult, Context], None]

    def __call__(self, feeds: Mapping[str, Feed]) -> dict[str, float]:
        """The live model and the further ones, on each set. Raises `Interrupted` for a `quit`."""
        while True:
            with contextlib.suppress(Again):  # in smaller pieces, from the start, as a replay will run it
                return self._evaluate(feeds)

    def _evaluate(self, feeds: Mapping[str, Feed]) -> dict[str, float]:
        passes: list[_Pass] = []
        self.data.refresh()
        self.env.ranks.copy_buffers(self.task.forward)
        with at_eval_point(self.learners), self.task.wrapper.gathered():
            for split, feed in feeds.items():
                with evaluating(self.task.forward):
                    passes.append(self._pass(feed, split, split, None))
                for name, model in self.further_models().items():
                    self.env.ranks.copy_buffers(model)
                    with evaluating(self.task.forward), evaluating(model):
                        passes.append(self._pass(feed, split, f"{split}/{name}", model))
        numbers = iter(read_numbers([tensor for one in passes for tensor in one.pending.tensors]))
        values: dict[str, float] = {}
        for prefix, pending, stateful in passes:
            totals = combined(self.env.ranks.gather(pending.totals(numbers)), self.metrics.evaluation)
            values |= totals.values(prefix, self.metrics.evaluation)
            values |= {f"{prefix}/{name}": value for name, value in stateful.items()}
            if prefix in feeds and prefix != "quick":
                self._report_confusion(prefix, totals)
        return values

    def _pass(self, feed: Feed, split: str, prefix: str, model: nn.Module | None) -> _Pass:
        tally = StatefulTally(self.metrics.stateful, self.env.ranks, self.env.hardware.device)
        try:
            pending = self._run_batches(feed, split, model, tally)
        finally:
            feed.next_pass()
        if not any(self.env.ranks.gather(len(pending))):
            raise Refusal(f"{feed.options.key}: the data set is empty")
        stateful = tally.values()
        if not feed.options.is_preview:
            for name, curve in tally.curves.items():
                self._save_curve(f"{prefix}/{name}", curve)
        return _Pass(prefix, pending, stateful)

    def _report_confusion(self, split: str, totals: Totals) -> None:
        for metric in self.metrics.evaluation:
            if hasattr(metric, "matrix"):
                counts = metric.matrix(totals.tallies[metric.name])
                if len(counts) <= _MOST_CLASSES_DRAWN:
                    self.env.reporter.emit(Confusion(name=f"{split}/{metric.name}", counts=counts))

    def _save_curve(self, name: str, curve: object) -> None:
        """The newest alone, as a curve may have a point for each sample."""
        if not self.env.ranks.leads:
            return
        file = self.env.folder.path / "curves" / (re.sub(r"[^\w.-]+", "-", name) + ".pt")
        if not file.exists():
            self.env.reporter.say(
                f"{name} is not made of single numbers, so its newest value is in curves/{file.name}"
            )
        try:
            file.parent.mkdir(exist_ok=True)
            write_tensors(file, snapshot({"step": self.task.progress.step, "value": curve}))
        except (OSError, Refusal) as error:
            self.env.warn(f"{name} was not saved: {error}")

    def _run_batches(self, feed: Feed, split: str, model: nn.Module | None, tally: StatefulTally) -> Pending:
        forward, pieces = self.task.forward, self.splitter.pieces(training=False)
        pending = Pending(self.metrics.evaluation)

        def run(draw: Draw, index: int, piece: int) -> BatchResult | None:
            if draw.padding and not self.env.ranks.shards:  # with shards, the others need this rank's
                return None
            key = feed.options.key
            batch, context = self.task.ready_to_evaluate(draw.batch, key, split, index, model, piece)
            returned = forward.forward(batch, context, model)
            self.task.wrapper.end_forward(returned)
            result = detached(forward.read(returned, draw, context))
            if draw.padding:
                return None
            if model is None:
                self.after_batch(batch, result, context)
            if result.output is None:
                self.metrics.require_output()
            pending.add(result)
            return result

        for index, whole in enumerate(feed):
            self.env.inbox.give_way_to_quit()
            for piece, draw in enumerate(self.splitter.cut(whole, pieces, training=False)):
                tally.add(self.splitter.attempt(functools.partial(run, draw, index, piece), training=False))
        return pending
