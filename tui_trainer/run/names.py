"""What the names of scalars tell, and which of them people look for first."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache

_SPLITS = ("train", "val", "quick")
_NAMED_FIRST = ("lr", "grad_norm")  # then comes the group or the turn
_LEADING = {"loss": 0, "accuracy": 1, "lr": 4, "grad_norm": 5}  # 2 and 3 are for a split's other metrics
_OTHER_WORDS = {
    **dict.fromkeys(("validation", "valid", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("epoch", "batch", "step", "iter", "vs", "iterations", "metrics", "charts"), ""),
    "training": "train",
    "losses": "loss",
    "acc": "accuracy",
}


def is_rate(name: str) -> bool:
    return name.partition("/")[0] == "lr"


def metric_of(name: str) -> str:
    """`val/ema/loss` is the metric `loss` of the split `val/ema`, but `lr/d` is the metric `lr`."""
    return first if (first := name.partition("/")[0]) in _NAMED_FIRST else name.rpartition("/")[2]


def split_of(name: str) -> str:
    return name if name.partition("/")[0] in _NAMED_FIRST else name.rpartition("/")[0]


@cache
def in_our_words(tag: str) -> str:
    """What we would call another program's scalar: `Loss/train` and `epoch_loss` are `train/loss`."""
    spelled = re.findall(r"[^\W_]+", re.sub(r"learning.?rate", "lr", tag.lower()))
    words = list(dict.fromkeys(filter(None, (_OTHER_WORDS.get(word, word) for word in spelled))))
    split = next((word for word in words if word in (*_SPLITS, "test")), "")
    metric = "_".join(word for word in words if word != split)
    if tag.startswith("lr-"):  # Lightning's `lr-Adam`
        return "lr"
    if metric in ("lr", "grad_norm"):
        return metric
    if metric and (split or metric in ("loss", "accuracy")):
        return f"{split or 'train'}/{metric}"
    return tag


def in_reading_order(
    names: Iterable[str], monitor: str | None = None, meaning: Callable[[str], str] = str
) -> list[str]:
    """Loss, accuracy and what is monitored lead, a metric's splits stand together, and test scores come last.

    A long name, such as that of one class's score or one group's rate, follows the short ones.
    """
    main = ("loss", "accuracy", metric_of(monitor or ""))

    def place(name: str) -> tuple[object, ...]:
        metric, split, depth = metric_of(name), name.partition("/")[0], name.count("/")
        is_detail = depth > (0 if split in _NAMED_FIRST else 1) and name != monitor
        is_main = name == monitor or (metric in main and not is_detail)
        leading = _LEADING.get(metric, 2 if is_main else 3 if split in _SPLITS else 6)
        order = _SPLITS.index(split) if split in _SPLITS else len(_SPLITS)
        return split == "test", not is_main, is_detail, leading, metric, order, depth, len(name), name

    return sorted(names, key=lambda name: (place(meaning(name)), name))


def by_importance(values: Mapping[str, float], monitor: str | None) -> list[str]:
    """For where only a few fit: what is monitored, the losses, the highest rate, and the rest."""
    rates = outer_rates(values)
    highest = rates[:1] if rates and values[rates[0]] != values.get("lr") else []
    turns = [name for name in values if re.fullmatch("train/[^/]+/loss", name)]
    first = [
        name
        for name in (monitor, *turns, "train/loss", "val/loss", *highest, "lr")
        if name and name in values
    ]
    return list(dict.fromkeys([*first, *in_reading_order(values, monitor)]))


def outer_rates(values: Mapping[str, float], most: int = 2) -> list[str]:
    """The names of a few groups' rates, evenly spread from the highest to the lowest."""
    names = sorted((name for name in values if name.startswith("lr/")), key=lambda name: -values[name])
    if len(names) <= most:
        return names
    return [names[round(index * (len(names) - 1) / (most - 1))] for index in range(most)]


def main_metric(names: Iterable[str], monitor: str | None) -> str | None:
    """What stands beside the loss: accuracy, else what is monitored, else whatever else is scored."""
    metrics = {metric_of(name): None for name in names if name.partition("/")[0] in _SPLITS}
    choices = ("accuracy", metric_of(monitor or ""), *metrics)
    return next((metric for metric in choices if metric in metrics and metric != "loss"), None)
