"""Builds a job's parts from a config, in the order that `_ref_` may rely on, and wires them together."""

import contextlib
import difflib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tui_trainer.config import Builder, Config
from tui_trainer.config.schema import Settings
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.callbacks.run import Run
from tui_trainer.engine.compute.hardware import Hardware, choose_device
from tui_trainer.engine.compute.modes import start_training
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.data.sets import Data, DataBuilder
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.evaluation.evaluator import Evaluator
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.forward import DefaultStep, Forward
from tui_trainer.engine.health.guard import Guard
from tui_trainer.engine.health.layers import LayerWatch, summarise
from tui_trainer.engine.inbox import Inbox
from tui_trainer.engine.optim.gradients import LossScale
from tui_trainer.engine.optim.groups import Groups
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.optim.optimizers import build_optimizer
from tui_trainer.engine.optim.rate import LearningRate
from tui_trainer.engine.optim.schedule import Schedule
from tui_trainer.engine.overrides import Overrides
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.plan import Planner, run_length, steps_per_epoch
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.state import JobState
from tui_trainer.engine.step import Step
from tui_trainer.engine.task import Task
from tui_trainer.engine.timing import Timer
from tui_trainer.losses import adapt_loss
from tui_trainer.run import garbage
from tui_trainer.run.commands import ACTIONS
from tui_trainer.run.events import Mode
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.write.reporter import Reporter

_MOST_NAMED = 5


@dataclass(kw_only=True)
class Site:
    """What a job is built from, and where it reports."""

    config: Config
    builder: Builder
    folder: RunFolder
    reporter: Reporter
    ranks: Ranks
    launched: float  # by `time.monotonic`

    def warn(self, text: str) -> None:
        self.reporter.say(text, "warning")


class Job:
    """The parts, for the loop and for the commands that stand in for it. No part gets the whole."""

    def __init__(self, site: Site, environment: Environment, data: Data, *, fresh: bool) -> None:
        config, settings = site.config, site.config.settings
        hardware, self.ranks, seeder = environment
        self.data = data
        self.reporter = reporter = site.reporter
        self.progress = progress = Progress()
        self.inbox = inbox = Inbox(reporter, self.ranks, site.launched)
        self.timer = Timer(reporter.emit)
        per_epoch = steps_per_epoch(settings, data.train)
        site.builder.provide("run.total_steps", run_length(settings, per_epoch)[0])

        # The user's objects. Callbacks are set up before the optimizer is built, as they may add parameters.
        reporter.activity = "building the model"
        self.task = task = _build_task(site, environment, progress)
        self.metrics = metrics = _build_metrics(site, environment)
        self.monitor = monitor = _choose_monitor(config, data, metrics)
        _materialise_lazy_layers(task, data, environment)
        learners: list[Learner] = []
        run = Run(config, task, learners, data, progress, environment, inbox, reporter, fresh)
        self.hooks = hooks = Hooks(config, _build_callbacks(site, seeder), run, task, data, seeder)
        hooks.setup()
        data.refresh()
        self.learner = learner = _build_learner(site, seeder, task, monitor.mode)
        learners.append(learner)

        # What runs them.
        self.step = Step(
            task,
            learners,
            data,
            metrics,
            hooks,
            progress,
            inbox,
            environment,
            settings,
            lambda: reporter.emit(summarise(task.model)),
        )
        self.evaluator = Evaluator(
            task, learners, data, metrics, inbox, environment, hooks.models, hooks.after_batch, reporter
        )
        can = {"lr": learner.rate.exists, "eval": bool(data.val)}
        actions = tuple(action for action in ACTIONS if can.get(action, True))
        self.planner = planner = Planner(
            data.train, progress, monitor, metrics.modes, hardware.device, actions, per_epoch
        )
        self.epochs = epochs = Epochs(
            data,
            self.evaluator,
            metrics,
            monitor,
            learner.rate,
            hooks,
            progress,
            planner,
            self.ranks,
            reporter,
            self.timer,
        )

        # What watches, steers and saves them.
        self.guard = Guard(task, self.step, data.train, progress, environment, reporter.emit)
        watches = settings.log.layers and self.ranks.leads
        self.layers = LayerWatch(
            task.model, progress, learner.scale, reporter, on=watches, compiled=settings.compile
        )
        self.overrides = Overrides(
            config, task, learner, hooks.callbacks, planner, epochs, progress, inbox, reporter
        )
        self.state = JobState(
            task, data, hooks, learner, self.guard.health, monitor, epochs, progress, self.overrides, reporter
        )
        if settings.compile:
            task.forward.use_model(torch.compile(task.model))

    @property
    def settings(self) -> Settings:
        """With what has been changed by hand."""
        return self.overrides.settings


@contextlib.contextmanager
def built_job(site: Site, *, fresh: bool) -> Iterator[Job]:
    """Leaving the context ends the loader workers and restores torch's global switches."""
    config, settings = site.config, site.config.settings
    hardware = Hardware(settings, choose_device(config, site.ranks.local_rank))
    environment = Environment(hardware, site.ranks, Seeder(settings.seed or 0, hardware.device))
    site.builder.check_targets()
    garbage.collect_as_usual()
    with hardware.tuned(), torch.enable_grad(), contextlib.closing(_build_data(site, environment)) as data:
        yield Job(site, environment, data, fresh=fresh)


def _build_data(site: Site, environment: Environment) -> Data:
    hardware, ranks, seeder = environment
    site.reporter.activity = "loading the data"
    with ranks.leader_first():
        seeder.reseed("build", "vars")
        site.builder.build_vars()
        return DataBuilder(site.config, site.builder, seeder, hardware.device, ranks, site.warn).build()


def _build_part(site: Site, environment: Environment, spec: Any, key: str) -> Any:
    """A loss, a step function or a metric."""
    environment.seeder.reseed("build", key)
    built = None if spec is None else site.builder.build_callable(spec, key)
    if isinstance(built, nn.Module):
        environment.hardware.place_module(built)
    return built


def _build_task(site: Site, environment: Environment, progress: Progress) -> Task:
    config, settings, (hardware, ranks, seeder) = site.config, site.config.settings, environment
    seeder.reseed("build", "model")
    model = site.builder.build(settings.model, "model")
    if not isinstance(model, nn.Module):
        raise config.error("model", f"must build a torch.nn.Module, not {type(model).__name__}")
    hardware.place_module(model)
    if kept := start_training(model):
        more = f" and {len(kept) - _MOST_NAMED} more" if len(kept) > _MOST_NAMED else ""
        site.reporter.say(
            f"left in eval mode, as you built it: {', '.join(kept[:_MOST_NAMED]) or 'the model'}{more}"
        )
    model = ranks.prepare(model)
    site.builder.provide("model", model)

    loss = _build_part(site, environment, settings.loss, "loss")
    step = _build_part(site, environment, settings.step, "step")
    try:
        adapted = None if loss is None or step is not None else adapt_loss(loss)
    except ValueError as error:
        raise config.error("loss", str(error)) from None
    call = DefaultStep(model, adapted, settings.model_input) if step is None else step
    forward = Forward(model, call, loss, hardware, site.warn)
    return Task(model, loss, step, forward, hardware, progress, site.folder)


def _build_metrics(site: Site, environment: Environment) -> Metrics:
    specs = site.config.settings.metrics
    built = [_build_part(site, environment, spec, f"metrics.{index}") for index, spec in enumerate(specs)]
    try:
        return Metrics(built, specs)
    except ValueError as error:
        raise site.config.error("metrics", str(error)) from None


def _materialise_lazy_layers(task: Task, data: Data, environment: Environment) -> None:
    if any(map(nn.parameter.is_lazy, [*task.forward.parameters(), *task.forward.buffers()])):
        batch = environment.hardware.place_batch(data.train.first_batch())
        environment.seeder.reseed("build", "lazy layers")
        task.evaluate(batch)


def _build_callbacks(site: Site, seeder: Seeder) -> dict[str, Any]:
    callbacks = {}
    for name, spec in site.config.settings.callbacks.items():
        seeder.reseed("build", "callbacks", name)
        callbacks[name] = site.builder.build(spec, f"callbacks.{name}")
    return callbacks


def _build_learner(site: Site, seeder: Seeder, task: Task, mode: Mode) -> Learner:
    seeder.reseed("build", "optimizer")
    build = functools.partial(build_optimizer, site.config, site.builder, task.model, task.forward)
    groups = Groups(task.forward, build, site.warn)
    site.builder.provide("optimizer", groups.optimizer)
    schedule = Schedule(site.builder, groups.optimizer, mode, site.warn)
    rate = LearningRate(groups.optimizer, schedule, [group.lr_scale for group in groups.settings])
    return Learner(groups, rate, LossScale(site.config.settings.precision == "fp16"))


def default_monitor(data: Data) -> str:
    return f"{next(iter(data.val), 'train')}/loss"


def _choose_monitor(config: Config, data: Data, metrics: Metrics) -> Monitor:
    stated = config.settings.monitor
    if stated is None:
        return Monitor(default_monitor(data), "min")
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
