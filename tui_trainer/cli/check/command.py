"""The report. Each part is printed once it is known, since the next may fail."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.check import speed
from tui_trainer.cli.check.memory import MemoryReport
from tui_trainer.cli.check.rehearsal import Rehearsal
from tui_trainer.cli.check.samples import write_samples
from tui_trainer.cli.output import complain, show, table
from tui_trainer.config import Config, load_config, without_digests
from tui_trainer.config.config import leaves
from tui_trainer.config.schema import DEFAULTS, SETTINGS_BY_KEY
from tui_trainer.config.sections import GroupSettings
from tui_trainer.engine.build import Job, built_job
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.parallel import shardable
from tui_trainer.engine.preflight import check_job
from tui_trainer.engine.task import summarise
from tui_trainer.errors import Refusal
from tui_trainer.launch.scratch import scratch_setup, trial
from tui_trainer.launch.sinks import make_sinks, require_extras
from tui_trainer.nested import named_tensors
from tui_trainer.run import text

_MOST_MODULES = 40
_MOST_TENSORS = 30
_EXTREMES = {"min": "lowest", "max": "highest"}

# Each of these would make the few steps take long, end them early, or write where nothing stays.
_WHILE_CHECKING = {
    "quit_after_minutes": None,
    "evaluation.at_start": False,
    "checkpoint.every_steps": None,
    "checkpoint.every_epochs": None,
    "checkpoint.every_minutes": None,
    "nan.keep_batches": 0,
    "nan.rollbacks": 0,
}


def check_command(
    words: Sequence[str], steps: int | None, samples: Path | None, sample_rate: int | None
) -> int:
    if steps is not None and steps < 2:
        raise Refusal("--steps must be at least 2: one before the stop, and one after it")
    if sample_rate is not None and not 0 < sample_rate < 1 << 30:
        raise Refusal("--sample-rate must be a rate in Hz, such as 16000")
    config = load_config(*split_words(words, needs_file=True))

    def section(title: str, lines: Iterable[str]) -> None:
        show(config.redact("\n".join([title, *(f"  {line}" for line in lines), ""])))

    section("Config, without the keys that have their defaults", _config_lines(config))
    memory = MemoryReport(config, section)
    with (
        trial(config, complain) as transcript,
        scratch_setup(config.with_values(_WHILE_CHECKING)) as setup,
        memory.telling_if_it_runs_out(),
    ):
        require_extras(config)
        rehearsal = Rehearsal(setup, transcript.warn, steps)
        with built_job(rehearsal.setup, fresh=True) as job:
            make_sinks(setup.config, rehearsal.setup.builder, setup.folder)  # they get no events
            memory.begin(job)
            section("Data", _data_lines(job))
            batch = job.data.train.first_batch()
            section("First batch", _batch_lines(batch))
            if samples is not None:
                rate = sample_rate or getattr(job.data.whole, "sample_rate", None)
                section("Samples", write_samples(batch, samples.expanduser(), rate))
            section("Model", _model_lines(job, batch))
            check_job(job)
            if memory.is_sharded:  # this one process is not, so only a run would refuse these
                shardable.check_settings(config)
                shardable.check_parameters(job.task.forward, config)
                shardable.check_callbacks(job.hooks.callbacks, config)
            ending = rehearsal.train(job)
            figures = [(f"step {step}", text.figures(values)) for step, values in rehearsal.steps.items()]
            section("Training", table([figures[0], figures[-1]] if len(figures) > 1 else figures))
            if ending.state in ("diverged", "failed"):
                memory.tell_if_it_ran_out(ending.reason)
                complain(f"error: {ending.state} at step {job.progress.step}: {config.redact(ending.reason)}")
                return ending.exit_code
            scores, seconds = speed.evaluate_briefly(job)
            title = f"Evaluation, on up to {speed.EVALUATED_BATCHES} batches a set"
            section(title, _score_lines(job, scores))
            memory.measure(job)
            section("Speed", speed.speed_lines(job, rehearsal.step_seconds(), seconds))
        del job  # before the second is built
        section("Stop and resume", rehearsal.resume())
    show("Nothing was kept." if samples is None else f"Nothing was kept but the samples in {samples}.")
    return 0


def _config_lines(config: Config) -> list[str]:
    defaults = {key: field.default for key, field in SETTINGS_BY_KEY.items()} | dict(leaves(DEFAULTS))
    for name in config.settings.groups:
        defaults |= {f"groups.{name}.{key}": value for key, value in GroupSettings()}
    usual = [(key, value) for key, value in defaults.items() if not key.endswith("._target_")]
    return table([(key, _spelled(value)) for key, value in config.flat.items() if (key, value) not in usual])


def _spelled(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return without_digests(value).removeprefix(f"{Path.cwd()}/")


def _data_lines(job: Job) -> list[str]:
    feeds = {"train": job.data.train} | job.data.val | job.data.test
    return table([(name, _size(feed)) for name, feed in feeds.items()])


def _size(feed: Feed) -> str:
    if (batches := feed.batches_per_pass()) is None:
        return "a stream of unknown length"
    counted = f"{batches:,} batch{'' if batches == 1 else 'es'}"
    has_samples = isinstance(feed.dataset, Sized) and feed.options.batch_size is not None
    return f"{text.plural(len(feed.dataset), 'sample')}, {counted}" if has_samples else counted


def _batch_lines(batch: Any) -> Iterator[str]:
    rows = [
        (f"batch{path}", str(tensor.dtype).removeprefix("torch."), _shape(tensor), _range(tensor))
        for path, tensor in named_tensors(batch)
    ]
    parts = batch.items() if isinstance(batch, Mapping) else enumerate(batch) if type(batch) is list else ()
    rows += [(f"batch[{key!r}]", type(part).__name__, "", "") for key, part in parts if not _has_tensor(part)]
    yield from table(rows[:_MOST_TENSORS]) or [f"a {type(batch).__name__}"]
    if len(rows) > _MOST_TENSORS:
        yield f"and {len(rows) - _MOST_TENSORS} more"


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


def _model_lines(job: Job, batch: Any) -> Iterator[str]:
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
    yield from table([("module", "type", "output", "parameters"), *rows], right=3)
    if len(shown) < len(modules):
        yield f"and {text.plural(len(modules) - len(shown), 'further module')}"
    weights = sum(parameter.numel() * parameter.element_size() for parameter in job.task.model.parameters())
    yield (
        f"{whole.trainable:,} trainable and {whole.frozen:,} frozen parameters, {text.size(weights)}, "
        f"on {job.env.hardware.device} in {job.settings.precision}"
    )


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


def _score_lines(job: Job, scores: Mapping[str, float]) -> Iterator[str]:
    yield text.figures(scores) if job.data.val else "there is no data.val"
    if job.data.test:
        yield "a batch of data.test runs too"
    yield f"the best checkpoint is the one with the {_EXTREMES[job.monitor.mode]} {job.monitor.name}"
