"""Scores models on evaluation sets. It changes nothing that training depends on."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from tui_trainer.engine.checkpoints.file import write_tensors
from tui_trainer.engine.checkpoints.snapshot import snapshot
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.evaluation.stateful_tally import StatefulTally
from tui_trainer.engine.evaluation.totals import Totals, Unread, combined
from tui_trainer.engine.job import Job
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Confusion

_BATCHES_PER_READ = 32
_MOST_CLASSES_DRAWN = 200


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Afterwards each layer is in the mode that it was in: a frozen BatchNorm stays frozen."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(modes[0][1])  # some layers do more in `train` than set the flag
        for part, training in modes:
            part.training = training


def evaluate(job: Job, feeds: Mapping[str, Feed]) -> dict[str, float]:
    """The live model and the callbacks' models, on each set. Raises `Interrupted` for a `quit`."""
    values: dict[str, float] = {}
    job.refresh_data()
    job.ranks.copy_buffers(job.forward)
    with evaluating(job.forward):
        for split, feed in feeds.items():
            values |= _score(job, feed, split, split, None)
            for name, model in job.hooks.models().items():
                job.ranks.copy_buffers(model)
                with evaluating(model):
                    values |= _score(job, feed, split, f"{split}/{name}", model)
    return values


def _score(job: Job, feed: Feed, split: str, prefix: str, model: nn.Module | None) -> dict[str, float]:
    metrics = job.metrics
    tally = StatefulTally(metrics.stateful, job.ranks, job.hardware)
    try:
        totals = _run_batches(job, feed, split, model, tally)
    finally:
        feed.next_pass()
    totals = combined(job.ranks.gather(totals), metrics.evaluation)
    if not totals.samples:
        raise Refusal(f"{feed.loading.key}: the data set is empty")
    values = totals.values(prefix, metrics.evaluation)
    values |= {f"{prefix}/{name}": value for name, value in tally.values().items()}
    if not feed.loading.is_preview:
        for name, curve in tally.curves.items():
            _save_curve(job, f"{prefix}/{name}", curve)
    for metric in metrics.evaluation:
        if hasattr(metric, "matrix") and model is None and split != "quick":
            counts = metric.matrix(totals.tallies[metric.name])
            if len(counts) <= _MOST_CLASSES_DRAWN:
                job.reporter.emit(Confusion(name=f"{prefix}/{metric.name}", counts=counts))
    return values


def _save_curve(job: Job, name: str, curve: object) -> None:
    """The newest alone, as a curve may have a point for each sample."""
    file = job.folder.path / "curves" / (re.sub(r"[^\w.-]+", "-", name) + ".pt")
    if not file.exists():
        job.reporter.say(
            f"{name} is not made of single numbers, so its newest value is in curves/{file.name}"
        )
    try:
        file.parent.mkdir(exist_ok=True)
        write_tensors(file, snapshot({"step": job.progress.step, "value": curve}))
    except (OSError, Refusal) as error:
        job.reporter.say(f"{name} was not saved: {error}", "warning")


def _run_batches(job: Job, feed: Feed, split: str, model: nn.Module | None, tally: StatefulTally) -> Totals:
    totals, unread = Totals(), Unread(job.metrics.evaluation)
    for index, draw in enumerate(iter(feed.draw, None)):
        job.inbox.give_way_to_quit()
        if draw.padding:
            tally.add(None)
            continue
        batch, context = job.hardware.place_batch(draw.batch), job.context(split, index, model)
        job.seeder.reseed("evaluation", feed.loading.key, index, job.ranks.rank)
        result = job.forward.read(job.forward.forward(batch, context, model), draw, context)
        if model is None:
            job.hooks.after_batch(batch, result, context)
        unread.add(result)
        tally.add(result)
        if len(unread) == _BATCHES_PER_READ:
            unread.read_into(totals)
    unread.read_into(totals)
    return totals
