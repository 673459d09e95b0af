"""`eval`: scores saved weights, and changes nothing in their run."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.output import complain, show, table, tracked
from tui_trainer.config import diff
from tui_trainer.engine.build import Job
from tui_trainer.engine.checkpoints.weights import Weights, find_weights
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.evaluation.samples import highest_losses, one_by_one, source_of
from tui_trainer.errors import Refusal
from tui_trainer.launch.pretrained import edits_since
from tui_trainer.launch.scratch import scratch_job, trial
from tui_trainer.run import strict_json, text

_SCORING_PARTS = ("model", "loss", "step", "callbacks", "progress")
_SET_KEYS = ("data.train", "data.val", "data.test")


def eval_command(
    source: Path,
    words: Sequence[str],
    sets: Sequence[str],
    which: str | None,
    worst: int | None,
    *,
    as_json: bool,
) -> int:
    if worst is not None and worst < 1:
        raise Refusal(f"--worst must be at least 1, not {worst}")
    weights = find_weights(source, which)
    with saved_job(weights, words) as job, contextlib.ExitStack() as cleanup:
        feeds = chosen_feeds(job, sets)
        singly = {split: one_by_one(feed) for split, feed in feeds.items()} if worst else {}
        for feed in (*feeds.values(), *singly.values()):
            cleanup.callback(feed.close)
        highest = {split: _worst(job, feed, split, worst or 0) for split, feed in singly.items()}
        values = job.evaluator(feeds)
    if as_json:
        report = {key: weights.checkpoint()[key] for key in ("step", "epoch")} | {"metrics": values}
        show(strict_json.encode(report | ({"worst": highest} if worst else {})).decode())
        return 0
    lines = [f"{weights.folder or weights.file.name}: {weights}"]
    lines += table([(f"  {name}", text.number(value)) for name, value in values.items()])
    for split, found in highest.items():
        lines.append(f"the highest losses of {split}, by index in {found['dataset']}")
        lines += table([(f"  {one['index']}", text.number(one["loss"])) for one in found["samples"]], right=0)
    show("\n".join(lines))
    return 0


def _worst(job: Job, feed: Feed, split: str, most: int) -> dict[str, Any]:
    with contextlib.closing(feed), contextlib.closing(tracked(feed, split, feed.batches_per_pass())) as draws:
        losses = highest_losses(job.task, feed, draws, split, most)
    return {"dataset": source_of(feed), "samples": [{"index": index, "loss": loss} for index, loss in losses]}


@contextlib.contextmanager
def saved_job(weights: Weights, words: Sequence[str]) -> Iterator[Job]:
    """Theirs, ready to be evaluated. What the user's code prints meanwhile stays out of our output."""
    files, overrides = split_words(words)
    if files:
        raise Refusal(f"{files[0]} is not KEY=VALUE; name a set with --set, and weights with --weights")
    checkpoint = weights.checkpoint()
    steered = checkpoint["steered"]["settings"]  # loss weights that were set by hand count too
    own = weights.config().with_values({key: steered[key] for key in steered if key.startswith("loss.")})
    config = own.with_overrides(overrides)
    # What a data set saved belongs to that data set, and not to one that an override put in its place.
    same_data = not any(change.key.startswith(_SET_KEYS) for change in diff(own.flat, config.flat))
    parts = (*_SCORING_PARTS, "data") if same_data else _SCORING_PARTS
    if edits := edits_since(weights, config):
        complain(f"warning: {edits}")
    with (
        trial(config, complain) as transcript,
        contextlib.redirect_stdout(sys.stderr),
        scratch_job(
            config, transcript, checkpoint=checkpoint, only=parts, source_copies=weights.source_copies
        ) as job,
    ):
        yield job


def training_feed(job: Job) -> Feed:
    """Each sample once, whatever the sampler would draw."""
    return job.data.train.like(
        shuffle=False, drop_last=False, repeat=True, sampler=None, collate=job.data.collate
    )


def chosen_feeds(job: Job, names: Sequence[str]) -> dict[str, Feed]:
    held_out = job.data.val | job.data.test
    if not names and not held_out:
        raise Refusal("the run has neither data.val nor data.test; --set train scores its training set")
    chosen = {} if names else held_out
    for name in names:
        fitting = {key: feed for key, feed in held_out.items() if f"{key}/".startswith(f"{name}/")}
        if name == "train":
            fitting = {name: training_feed(job)}
        if not fitting:
            raise Refusal(f"the run has no set {name}; it has {', '.join(['train', *held_out])}")
        chosen |= fitting
    return chosen
