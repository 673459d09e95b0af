"""Speed against a yardstick that runs just before and just after, since a machine's speed drifts."""

import gc
import math
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks import contenders, jobs
from benchmarks.figures import report

Contender = Callable[[Any, Any, int], None]
# Of the yardstick's. In a run's first three, its watchdog process loads on a core that training would use.
_START_SECONDS = 4.0


def small(rounds: int) -> None:
    """Fashion-MNIST and a 784-128-10 net. Speed as a share of the floor's."""
    peers = {name: getattr(contenders, name) for name in ("plain", "ignite", "accelerate", "lightning")}
    race(contenders.floor, {"tui-trainer": contenders.ours} | peers, jobs.small_net, jobs.fashion(), rounds)


def convolutional(rounds: int) -> None:
    """The net of configs/fashion_mnist.yaml, on 6,400 images. Speed as a share of the plain loop's."""
    race(contenders.plain, {"tui-trainer": contenders.ours}, jobs.conv_net, jobs.fashion(6400), rounds)


def item_by_item(rounds: int) -> None:
    """The small job on a data set with only `__getitem__`. Speed as a share of the plain loop's."""
    dataset = jobs.ItemByItem(jobs.fashion())
    race(contenders.plain, {"tui-trainer": contenders.ours}, jobs.small_net, dataset, rounds)


def race(
    yardstick: Contender,
    field: Mapping[str, Contender],
    net: Callable[[], Any],
    dataset: Any,
    rounds: int,
    lap: int = 0,
) -> None:
    """Times a `lap` of steps, by default an epoch."""
    lap = lap or math.ceil(len(dataset) / jobs.BATCH_SIZE)

    def lap_after(warm_up: int, contender: Contender) -> float:
        """Up to the next one's first step, so that whatever happens at an epoch's end counts."""
        del jobs.STAMPS[:]
        gc.collect()
        contender(net(), dataset, steps := (warm_up + 1) * lap + 1)
        assert len(jobs.STAMPS) == steps
        return jobs.STAMPS[-1] - jobs.STAMPS[-1 - lap]

    ratios: dict[str, list[float]] = {name: [] for name in field}
    marks = [lap_after(1, yardstick)]
    for _ in range(rounds):
        for name, contender in field.items():
            warm_up = math.ceil(_START_SECONDS / marks[0]) if name.startswith("tui-trainer") else 1
            seconds = lap_after(warm_up, contender)
            marks.append(lap_after(1, yardstick))
            ratios[name].append((marks[-2] + marks[-1]) / 2 / seconds)
    report("the yardstick's step", [1e6 * seconds / lap for seconds in marks], "µs", 0)
    for name, values in ratios.items():
        report(name, values)
