"""Single samples of a set: where the user finds them, and which have the highest loss."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from tui_trainer.engine.compute.modes import evaluating
from tui_trainer.engine.data.feed import Draw, Feed
from tui_trainer.engine.data.indexed import Split
from tui_trainer.engine.data.sets import is_stream
from tui_trainer.engine.forward import read_result
from tui_trainer.engine.task import Task
from tui_trainer.errors import Refusal


class Loss(NamedTuple):
    sample: Any  # its index
    value: float


def source_of(feed: Feed) -> str:
    """The key of the data set that indices refer to. Shares and folds were taken out of `data.train`."""
    return "data.train" if isinstance(feed.dataset, Split) else feed.options.key


def in_order(feed: Feed, **changes: Any) -> Feed:
    """Several workers would take turns with a stream, and a batch sampler has an order of its own."""
    options = feed.options
    workers = min(1, options.workers) if is_stream(feed.dataset) else options.workers
    size = options.batch_size or (None if options.batch_sampler is None else 1)
    return feed.like(**{"workers": workers, "batch_size": size, "batch_sampler": None} | changes)


def indices_of(feed: Feed, draw: Draw, done: int, count: int) -> Sequence[Any]:
    """Of a batch's `count` rows, which follow `done` others. None where collating changed their number."""
    if draw.indices is None or (feed.has_own_batches and count != 1):
        return range(done, done + count)
    indices = draw.indices.tolist() if isinstance(draw.indices, Tensor) else draw.indices
    if len(indices) != count:
        return [None] * count
    return [feed.dataset.indices[index] for index in indices] if isinstance(feed.dataset, Split) else indices


def one_by_one(feed: Feed) -> Feed:
    """The same samples in batches of one, since a loss only tells a batch's mean."""
    if isinstance(feed.dataset, DataLoader):
        raise Refusal(
            f"{feed.options.key} is a DataLoader, whose samples cannot be scored singly; name its data set"
        )
    options = in_order(feed).options
    most = options.max_batches and options.max_batches * (options.batch_size or 1)
    return in_order(feed, batch_size=options.batch_size and 1, max_batches=most)


def highest_losses(task: Task, feed: Feed, draws: Iterable[Draw], split: str, most: int) -> list[Loss]:
    """The highest first, and NaN before all. `draws` are those of a feed from `one_by_one`."""
    heap: list[tuple[bool, float, int, Loss]] = []
    listed: set[Any] = set()  # a sampler may draw a sample again
    with evaluating(task.forward):
        for place, draw in enumerate(draws):
            batch, context = task.ready_to_evaluate(draw.batch, feed.options.key, split, place)
            mean = read_result(task.forward.forward(batch, context, task.model), batch, context).loss
            if mean is None:
                raise Refusal("--worst needs the step function to return a `loss` in evaluation too")
            loss = Loss(indices_of(feed, draw, place, 1)[0], float(mean))
            if loss.sample not in listed:
                listed.add(loss.sample)
                is_nan = math.isnan(loss.value)
                heapq.heappush(heap, (is_nan, 0.0 if is_nan else loss.value, -place, loss))
                if len(heap) > most:
                    listed.remove(heapq.heappop(heap)[-1].sample)
    return [entry[-1] for entry in sorted(heap, reverse=True)]
