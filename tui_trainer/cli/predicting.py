"""`predict`: a model's outputs for one set, in a file."""

import codecs
import contextlib
import csv
import errno
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tui_trainer.cli.evaluating import chosen_feeds, saved_job, training_feed
from tui_trainer.cli.export import destination
from tui_trainer.cli.output import show, tracked
from tui_trainer.engine.build import Job
from tui_trainer.engine.checkpoints.file import write_tensors
from tui_trainer.engine.checkpoints.weights import find_weights
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.evaluation.predicting import Columns, Predictor, Rows, class_picker
from tui_trainer.engine.evaluation.samples import in_order, source_of
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.files import replacing

_MOST_COLUMNS = 1_000_000
_OR_PT = "write a .pt file"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def predict_command(
    source: Path, file: Path, words: Sequence[str], name: str | None, which: str | None
) -> int:
    if (ending := file.suffix.lower()) not in (".csv", ".pt", ".pth"):
        raise Refusal(f"{file} must end in .csv or .pt")
    file = destination(file, source)
    weights = find_weights(source, which)
    with saved_job(weights, words) as job:
        split, feed = _chosen_set(job, name)
        feed = _whole(job, feed, words)
        predictor = Predictor(job.task, job.settings.model_input, feed, split)
        batches = tracked(predictor, split, feed.batches_per_pass())
        write = functools.partial(_write_table, job=job) if ending == ".csv" else _write_tensors
        try:
            with contextlib.closing(feed), contextlib.closing(batches):
                count = write(file, batches)
        except OSError as error:
            if error.errno not in _NO_ROOM:  # any other is more likely the data set's
                raise
            raise Refusal(f"cannot write {file}: {error.strerror}") from None
    show(f"wrote the outputs of {weights} for {text.plural(count, 'sample')} of {split} to {file}")
    if ending == ".csv" and source_of(feed) != feed.options.key:
        show(f"its index is that in {source_of(feed)}")
    return 0


def _chosen_set(job: Job, name: str | None) -> tuple[str, Feed]:
    feeds = (job.data.test or job.data.val) if name is None else chosen_feeds(job, [name])
    if not feeds:
        raise Refusal("the run has neither data.test nor data.val; give data.test=..., or take --set train")
    if len(feeds) > 1:
        raise Refusal(f"a file holds one set; name one of {', '.join(feeds)} with --set")
    return next(iter(feeds.items()))


def _whole(job: Job, feed: Feed, overrides: Sequence[str]) -> Feed:
    """The run's limit was to keep its evaluations short. One on the command line is meant for this."""
    if any(word.partition("=")[0].endswith(".max_batches") for word in overrides):
        return in_order(feed)
    whole = in_order(feed, max_batches=None)
    if (limit := feed.options.max_batches) and whole.batches_per_pass() is None:
        job.env.warn(
            f"{feed.options.key} is read to its end, and not for the run's {limit} batches. "
            "For an endless stream, give its max_batches as an override"
        )
    return whole


def _write_tensors(file: Path, batches: Iterable[Rows]) -> int:
    indices, outputs, targets = zip(*batches, strict=True)
    content = {"output": outputs, "target": targets}
    write_tensors(file, {name: _nested(_joined(parts)) for name, parts in content.items() if parts[0]})
    return sum(map(len, indices))


def _joined(batches: Sequence[Columns]) -> Columns:
    """A part whose shape differs by batch becomes a list with an item for each sample."""
    joined = {}
    for keys in batches[0]:
        parts = [columns[keys] for columns in batches]
        shapes = {part.shape[1:] if isinstance(part, Tensor) else None for part in parts}
        joined[keys] = (
            torch.cat(parts) if len(shapes) == 1 and None not in shapes else [*itertools.chain(*parts)]
        )
    return joined


def _nested(columns: Columns) -> Any:
    """In dicts and tuples, as they came. Of a tuple such as (scores, loss), the one part that is left."""
    if () in columns:
        return columns[()]
    parts = {
        first: _nested({keys[1:]: column for keys, column in group})
        for first, group in itertools.groupby(columns.items(), lambda item: item[0][0])
    }
    if not all(isinstance(key, int) for key in parts):
        return parts
    return tuple(parts.values()) if len(parts) > 1 else parts.popitem()[1]


def _write_table(file: Path, batches: Iterable[Rows], job: Job) -> int:
    """A float is written with all the digits that it needs, and only text is in quotes."""
    with replacing(file) as raw:
        lines = codecs.getwriter("utf-8")(raw, "backslashreplace")
        writer = csv.writer(lines, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for count, (index, cells) in enumerate(_samples(batches, job), 1):
            if count == 1:
                widths = {name: len(group) for name, group in cells.items()}
                lines.write(",".join(_header(widths)) + "\n")
            for name, group in cells.items():
                if len(group) != widths[name]:
                    raise Refusal(
                        f"a CSV needs rows of one length, but the {name} of sample {index} has {len(group)} "
                        f"values, and those before it {widths[name]}; {_OR_PT}"
                    )
            writer.writerow([index, *itertools.chain(*cells.values())])
    return count


def _samples(batches: Iterable[Rows], job: Job) -> Iterator[tuple[Any, dict[str, list[Any]]]]:
    """Each one's index, and its cells by the name of their columns."""
    for place, rows in enumerate(batches):
        if not place:
            pick = class_picker(job.task.loss, lambda: training_feed(job).first_batch(), rows)
        outputs, targets = list(rows.output.values()), list(rows.target.values())
        groups = {"target": targets, "prediction": [pick(*outputs)] if pick else [], "output": outputs}
        for row, index in enumerate(rows.indices):
            yield index, {name: _cells(name, [part[row] for part in parts]) for name, parts in groups.items()}


def _header(widths: dict[str, int]) -> list[str]:
    names = ["index"]
    for name, width in widths.items():
        names += [name] if width == 1 and name != "output" else [f"{name}_{place}" for place in range(width)]
    return names


def _cells(name: str, value: Any) -> list[Any]:
    if isinstance(value, Tensor) and value.numel() > _MOST_COLUMNS:
        raise Refusal(f"a sample's {name} has the shape {list(value.shape)}, too much for a CSV; {_OR_PT}")
    if isinstance(value, Tensor) and not value.is_complex():
        return (value.long() if value.dtype is torch.bool else value).flatten().tolist()
    if isinstance(value, list):
        return [cell for item in value for cell in _cells(name, item)]
    if not isinstance(value, str | int | float | None):
        kind = "complex" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise Refusal(f"a sample's {name} is {kind}, which a CSV cannot hold; {_OR_PT}")
    return [int(value) if isinstance(value, bool) else value]
