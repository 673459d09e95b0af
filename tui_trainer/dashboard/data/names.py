"""What the names of scalars tell: `val/ema/loss` is the metric `loss` of the split `val/ema`."""

from collections.abc import Iterable

_SPLITS = ("train", "val", "quick")


def metric_of(name: str) -> str:
    return name.rpartition("/")[2]


def split_of(name: str) -> str:
    return name.rpartition("/")[0]


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Loss and accuracy lead, a metric's splits stand together, and one-off test scores come last."""

    def place(name: str) -> tuple[bool, int, str, int, int, str]:
        metric, split = metric_of(name), name.partition("/")[0]
        leading = {"loss": 0, "accuracy": 1, "lr": 3, "grad_norm": 4}.get(
            metric, 2 if split in _SPLITS else 5
        )
        order = _SPLITS.index(split) if split in _SPLITS else len(_SPLITS)
        return split == "test", leading, metric, order, name.count("/"), name

    return sorted(names, key=place)


def main_metric(names: Iterable[str], monitor: str | None) -> str | None:
    """What stands beside the loss: accuracy, else what is monitored, else whatever else is scored."""
    metrics = {metric_of(name): None for name in names if name.partition("/")[0] in _SPLITS}
    choices = ("accuracy", metric_of(monitor or ""), *metrics)
    return next((metric for metric in choices if metric in metrics and metric != "loss"), None)
