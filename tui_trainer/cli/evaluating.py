"""`eval`: scores saved weights, and changes nothing in their run."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.output import complain, show, table
from tui_trainer.config import diff
from tui_trainer.engine.build import Job
from tui_trainer.engine.checkpoints.weights import find_weights
from tui_trainer.engine.data.feed import Feed
from tui_trainer.errors import Refusal
from tui_trainer.launch.resolve.choosing import edited_sources
from tui_trainer.launch.scratch import scratch_job, trial
from tui_trainer.run import strict_json, text

_SCORING_PARTS = ("model", "loss", "step", "callbacks", "progress")
_SET_KEYS = ("data.train", "data.val", "data.test")


def eval_command(
    source: Path, words: Sequence[str], sets: Sequence[str], which: str | None, *, as_json: bool
) -> int:
    files, overrides = split_words(words)
    if files:
        raise Refusal(f"{files[0]} is not KEY=VALUE; name a set with --set, and weights with --weights")
    weights = find_weights(source, which)
    steered = weights.checkpoint()["steered"]["settings"]  # loss weights that were set by hand count too
    own = weights.config().with_values({key: steered[key] for key in steered if key.startswith("loss.")})
    config = own.with_overrides(overrides)
    # What a data set saved belongs to that data set, and not to one that an override put in its place.
    same_data = not any(change.key.startswith(_SET_KEYS) for change in diff(own.flat, config.flat))
    parts = (*_SCORING_PARTS, "data") if same_data else _SCORING_PARTS
    folder = weights.folder
    if folder is not None and (edited := edited_sources(folder.read_identity(), config)):
        complain(f"warning: {', '.join(edited)} changed since this run's last launch")

    with (
        trial(config, complain) as transcript,
        contextlib.redirect_stdout(sys.stderr),  # what the user's code prints must not spoil the JSON
        scratch_job(
            config,
            transcript,
            checkpoint=weights.checkpoint(),
            only=parts,
            source_copies=weights.source_copies,
        ) as job,
        contextlib.ExitStack() as cleanup,
    ):
        feeds = _chosen_feeds(job, sets)
        for feed in feeds.values():
            cleanup.callback(feed.close)
        values = job.evaluator(feeds)
    if as_json:
        place = {key: weights.checkpoint()[key] for key in ("step", "epoch")}
        show(strict_json.encode(place | {"metrics": values}).decode())
    else:
        rows = table([(f"  {name}", text.number(value)) for name, value in values.items()])
        show("\n".join([f"{folder or weights.file.name}: {weights}", *rows]))
    return 0


def _chosen_feeds(job: Job, names: Sequence[str]) -> dict[str, Feed]:
    held_out = job.data.val | job.data.test
    if not names and not held_out:
        raise Refusal("the run has neither data.val nor data.test; --set train scores its training set")
    chosen = {} if names else held_out
    for name in names:
        fitting = {key: feed for key, feed in held_out.items() if f"{key}/".startswith(f"{name}/")}
        if name == "train":  # each sample once, whatever the sampler would draw
            fitting = {name: job.data.train.like(shuffle=False, drop_last=False, repeat=True, sampler=None)}
        if not fitting:
            raise Refusal(f"the run has no set {name}; it has {', '.join(['train', *held_out])}")
        chosen |= fitting
    return chosen
