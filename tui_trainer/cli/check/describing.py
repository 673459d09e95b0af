"""The lines that say what a job is made of."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.config import Config, without_digests
from tui_trainer.config.config import leaves
from tui_trainer.config.schema import DEFAULTS, SETTINGS_BY_KEY, GroupSettings
from tui_trainer.engine.build import Job
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.task import summarise
from tui_trainer.nested import named_tensors
from tui_trainer.run import text

_MOST_MODULES = 40
_MOST_TENSORS = 30
_EXTREMES = {"min": "lowest", "max": "highest"}


def table(rows: Sequence[Sequence[str]], right: int | None = None) -> list[str]:
    """`right` is a column of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if index == right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def config_lines(config: Config) -> list[str]:
    defaults = {key: field.default for key, field in SETTINGS_BY_KEY.items()} | dict(leaves(DEFAULTS))
    for name in config.settings.groups:
        defaults |= {f"groups.{name}.{key}": value for key, value in GroupSettings()}
    rows = [
        (key, _spelled(value))
        for key, value in config.flat.items()
        if key.endswith("._target_") or key not in defaults or defaults[key] != value
    ]
    return table(rows)


def _spelled(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return without_digests(value).removeprefix(f"{Path.cwd()}/")


def data_lines(job: Job) -> list[str]:
    feeds = {"train": job.data.train} | job.data.val | job.data.test
    return table([(name, _size(feed)) for name, feed in feeds.items()])


def _size(feed: Feed) -> str:
    if (batches := feed.batches_per_pass()) is None:
        return "a stream of unknown length"
    counted = f"{batches:,} batch{'' if batches == 1 else 'es'}"
    has_samples = isinstance(feed.dataset, Sized) and feed.options.batch_size is not None
    return f"{text.plural(len(feed.dataset), 'sample')}, {counted}" if has_samples else counted


def batch_lines(batch: Any) -> list[str]:
    rows = [
        (f"batch{path}", str(tensor.dtype).removeprefix("torch."), _shape(tensor), _range(tensor))
        for path, tensor in named_tensors(batch)
    ]
    parts = batch.items() if isinstance(batch, Mapping) else enumerate(batch) if type(batch) is list else ()
    rows += [(f"batch[{key!r}]", type(part).__name__, "", "") for key, part in parts if not _has_tensor(part)]
    more = [f"and {len(rows) - _MOST_TENSORS} more"] * (len(rows) > _MOST_TENSORS)
    return table(rows[:_MOST_TENSORS]) + more if rows else [f"a {type(batch).__name__}"]


def _has_tensor(value: Any) -> bool:
    return next(named_tensors(value), None) is not None


def _shape(tensor: Tensor) -> str:
    return "nested" if tensor.is_nested else str(list(tensor.shape))


def _range(tensor: Tensor) -> str:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex() or not tensor.numel():
        return ""
    values = tensor.detach().cpu().double()
    if not tensor.is_floating_point():
        return f"{values.min():.0f} to {values.max():.0f}"
    if broken := int(values.isfinite().logical_not().sum()):
        return f"NOT FINITE in {text.plural(broken, 'place')}"
    return f"{values.min():.3g} to {values.max():.3g}, mean {values.mean():.3g}"


def model_lines(job: Job, batch: Any) -> list[str]:
    """As many levels of modules as fit."""
    whole, *modules = summarise(job.task.model).modules
    depth = 1
    while depth < len(modules) and sum(info.name.count(".") <= depth for info in modules) <= _MOST_MODULES:
        depth += 1
    shown = [info for info in modules if info.name.count(".") < depth][:_MOST_MODULES]
    shapes = _output_shapes(job, batch, ["", *(info.name for info in shown)])
    rows = [
        (info.name or "(model)", info.kind, shapes.get(info.name, ""), f"{info.trainable + info.frozen:,}")
        for info in (whole, *shown)
    ]
    weights = sum(parameter.numel() * parameter.element_size() for parameter in job.task.model.parameters())
    return [
        *table([("module", "type", "output", "parameters"), *rows], right=3),
        *[f"and {text.plural(len(modules) - len(shown), 'further module')}"] * (len(shown) < len(modules)),
        f"{whole.trainable:,} trainable and {whole.frozen:,} frozen parameters, {text.size(weights)}, "
        f"on {job.env.hardware.device} in {job.settings.precision}",
    ]


def _output_shapes(job: Job, batch: Any, names: list[str]) -> dict[str, str]:
    shapes: dict[str, str] = {}

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if (first := next(named_tensors(output), None)) is not None:
            shapes.setdefault(name, _shape(first[1]))

    with contextlib.ExitStack() as stack:
        for name in names:
            if not isinstance(module := job.task.model.get_submodule(name), torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(functools.partial(note, name)))
        with contextlib.suppress(Exception):  # the steps that follow meet the fault as training would
            job.task.evaluate(job.env.hardware.place_batch(batch))
    return shapes


def training_lines(steps: Mapping[int, Mapping[str, float]]) -> list[str]:
    shown = dict.fromkeys([min(steps), max(steps)] if steps else [])
    return table([(f"step {step}", text.figures(steps[step])) for step in shown])


def evaluation_lines(job: Job, values: Mapping[str, float]) -> list[str]:
    lines = [text.figures(values)] if job.data.val else ["there is no data.val"]
    if job.data.test:
        lines.append("a batch of data.test runs too")
    return [
        *lines,
        f"the best checkpoint is the one with the {_EXTREMES[job.monitor.mode]} {job.monitor.name}",
    ]
