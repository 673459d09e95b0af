"""Builds a job from a config, in the order that `_ref_` may rely on."""

import contextlib
import difflib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tui_trainer.config import Builder, Config
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.callbacks.run import Run
from tui_trainer.engine.compute.hardware import Hardware, choose_device
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.control.inbox import Inbox
from tui_trainer.engine.data.sets import Data, DataBuilder, first_batch
from tui_trainer.engine.evaluation.evaluator import evaluating
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.forward import DefaultStep, Forward
from tui_trainer.engine.job import Job, run_length, steps_per_epoch
from tui_trainer.engine.optim.gradients import LossScale
from tui_trainer.engine.optim.optimizers import build_optimization
from tui_trainer.engine.optim.rate import LearningRate
from tui_trainer.engine.optim.schedule import Schedule
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.losses import adapt_loss
from tui_trainer.run import garbage
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.write.reporter import Reporter


@dataclass(kw_only=True)
class Site:
    """What a job is built from, and where it reports."""

    config: Config
    builder: Builder
    folder: RunFolder
    reporter: Reporter
    ranks: Ranks
    launched: float  # by `time.monotonic`


@contextlib.contextmanager
def built_job(site: Site, *, fresh: bool) -> Iterator[Job]:
    """Leaving the context ends the loader workers and restores torch's global switches."""
    hardware = Hardware(site.config.settings, choose_device(site.config, site.ranks.local_rank))
    site.builder.check_targets()
    garbage.collect_as_usual()
    with hardware.tuned(), torch.enable_grad():
        job = _build_parts(site, hardware, fresh)
        try:
            _prepare_training(site, job)
            yield job
        finally:
            job.data.close()


def _build_parts(site: Site, hardware: Hardware, fresh: bool) -> Job:
    config, builder, settings = site.config, site.builder, site.config.settings
    seeder = Seeder(settings.seed or 0, hardware.device)
    warn = functools.partial(site.reporter.say, level="warning")
    site.reporter.activity = "loading the data"
    with site.ranks.leader_first():
        seeder.reseed("build", "vars")
        builder.build_vars()
        data = DataBuilder(config, builder, seeder, hardware.device, site.ranks, warn).build()
    per_epoch = steps_per_epoch(settings, data)
    builder.provide("run.total_steps", run_length(settings, per_epoch)[0])

    site.reporter.activity = "building the model"
    seeder.reseed("build", "model")
    model = builder.build(settings.model, "model")
    if not isinstance(model, nn.Module):
        raise config.error("model", f"must build a torch.nn.Module, not {type(model).__name__}")
    hardware.place_module(model)
    model = site.ranks.prepare(model)
    model.train()
    builder.provide("model", model)

    def part(spec: Any, key: str) -> Any:
        seeder.reseed("build", key)
        built = None if spec is None else builder.build_callable(spec, key)
        if isinstance(built, nn.Module):
            hardware.place_module(built)
        return built

    loss, step = part(settings.loss, "loss"), part(settings.step, "step")
    try:
        adapted = None if loss is None or step is not None else adapt_loss(loss)
    except ValueError as error:
        raise config.error("loss", str(error)) from None
    metrics = Metrics(config, [part(spec, f"metrics.{index}") for index, spec in enumerate(settings.metrics)])
    call = DefaultStep(model, adapted, settings.model_input) if step is None else step
    return Job(
        launch_config=config,
        config=config,
        settings=settings,
        folder=site.folder,
        reporter=site.reporter,
        ranks=site.ranks,
        inbox=Inbox(site.reporter, site.ranks, site.launched),
        hardware=hardware,
        seeder=seeder,
        fresh=fresh,
        data=data,
        first_epoch_steps=per_epoch,
        model=model,
        loss=loss,
        step_function=step,
        forward=Forward(model, call, loss, hardware, warn),
        metrics=metrics,
        monitor=_choose_monitor(config, data, metrics),
        scale=LossScale(settings.precision == "fp16"),
    )


def _prepare_training(site: Site, job: Job) -> None:
    config, builder, settings = site.config, site.builder, site.config.settings
    _materialise_lazy_layers(job)
    callbacks = {}
    for name, spec in settings.callbacks.items():
        job.seeder.reseed("build", "callbacks", name)
        callbacks[name] = builder.build(spec, f"callbacks.{name}")
    job.hooks = Hooks(config, callbacks, Run(job), job.seeder)
    job.hooks.setup()
    job.refresh_data()
    job.seeder.reseed("build", "optimizer")
    job.optimization = build_optimization(config, builder, job.model, job.forward)
    builder.provide("optimizer", job.optimization.optimizer)
    warn = functools.partial(site.reporter.say, level="warning")
    job.schedule = Schedule(builder, job.optimization.optimizer, job.monitor.mode, warn)
    job.rate = LearningRate(job.optimization, job.schedule)
    job.configure(config)
    if settings.compile:
        job.forward.use_model(torch.compile(job.model))


def _materialise_lazy_layers(job: Job) -> None:
    if any(map(nn.parameter.is_lazy, [*job.forward.parameters(), *job.forward.buffers()])):
        batch = job.hardware.place_batch(first_batch(job.data.train))
        job.seeder.reseed("build", "lazy layers")
        with evaluating(job.forward):
            job.forward.forward(batch, job.context("val", 0))


def _choose_monitor(config: Config, data: Data, metrics: Metrics) -> Monitor:
    stated = config.settings.monitor
    if stated is None:
        return Monitor(f"{next(iter(data.val), 'train')}/loss", "min")
    if stated.name.startswith(("test/", "quick/")):
        raise config.error(
            "monitor", f"{stated.name} must not pick anything; monitor a figure of `val` or `train`"
        )
    if (mode := stated.mode or metrics.mode_of(stated.name)) is None:
        known = [f"{split}/{name}" for split in (*data.val, "train") for name in ("loss", *metrics.names)]
        nearest = "".join(
            f" Or did you mean {name}?" for name in difflib.get_close_matches(stated.name, known, 1)
        )
        raise config.error(
            "monitor",
            f"nothing is known to log {stated.name}. If your own code does, say which way is better: "
            f"{{name: {stated.name}, mode: max}} or min.{nearest}",
        )
    return Monitor(stated.name, mode)
