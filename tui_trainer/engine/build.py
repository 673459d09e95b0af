"""Builds a job's parts from a config, in the order that `_ref_` may rely on, and wires them together."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tui_trainer.config import Builder, Config
from tui_trainer.config.schema import Settings
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.callbacks.protocol import Run
from tui_trainer.engine.compiling import compile_task
from tui_trainer.engine.compute.devices import choose_device
from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.meta import is_on_meta, materialise
from tui_trainer.engine.compute.modes import start_training
from tui_trainer.engine.compute.recompute import recompute_layers
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.data.sets import Data, DataBuilder
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.evaluation.evaluator import Evaluator
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import choose_monitor
from tui_trainer.engine.forward import DefaultStep, Forward
from tui_trainer.engine.health.guard import Guard
from tui_trainer.engine.health.layers import LayerWatch
from tui_trainer.engine.inbox import Inbox
from tui_trainer.engine.optim.gradients import LossScale
from tui_trainer.engine.optim.groups import Groups
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.optim.optimizers import Named, build_optimizer, parameters_by_turn
from tui_trainer.engine.optim.rate import LearningRate
from tui_trainer.engine.optim.schedule import Schedule
from tui_trainer.engine.overrides import Overrides
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.plan import Planner, run_length, steps_per_epoch
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.splitting import Splitter
from tui_trainer.engine.state import JobState
from tui_trainer.engine.step import Step
from tui_trainer.engine.task import Task
from tui_trainer.engine.timing import Timer
from tui_trainer.engine.turns import Turns
from tui_trainer.losses import adapt_loss
from tui_trainer.run import garbage, text
from tui_trainer.run.commands import ACTIONS
from tui_trainer.run.events import Mode
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.write.reporter import Reporter


@dataclass
class Setup:
    """What a launch gives the engine."""

    config: Config
    builder: Builder
    folder: RunFolder
    reporter: Reporter
    ranks: Ranks
    launched: float  # by `time.monotonic`


@contextlib.contextmanager
def built_job(setup: Setup, *, fresh: bool) -> Iterator["Job"]:
    """Leaving the context ends the loader workers and restores torch's global switches."""
    config, builder, reporter, ranks = setup.config, setup.builder, setup.reporter, setup.ranks
    builder.check_targets()  # an import may be what makes a device known to torch
    hardware = Hardware(config.settings, choose_device(config, ranks.local_rank))
    seeder, inbox = Seeder(config.settings.seed or 0, hardware.device), Inbox(reporter, ranks, setup.launched)
    env = Environment(hardware, ranks, seeder, setup.folder, reporter, inbox, Timer(hardware.event_maker()))
    garbage.collect_as_usual()
    with hardware.tuned(), torch.enable_grad(), contextlib.closing(_build_data(env, config, builder)) as data:
        yield Job(env, config, builder, data, fresh=fresh)


class Job:
    """The parts, for the loop and for the commands that stand in for it. No part gets the whole."""

    def __init__(
        self, env: Environment, config: Config, builder: Builder, data: Data, *, fresh: bool
    ) -> None:
        self.env, self.data, settings = env, data, config.settings
        self.progress = progress = Progress()
        per_epoch = steps_per_epoch(settings, data.train)
        builder.provide("run.total_steps", run_length(settings, per_epoch)[0])

        # The user's objects. Callbacks are set up before the optimizer is built, as they may add parameters.
        env.reporter.activity = "building the model"
        self.task = task = _build_task(env, config, builder, progress)
        self.metrics = metrics = _build_metrics(env, config, builder)
        self.monitor = monitor = choose_monitor(config, data.val, metrics)
        _materialise_lazy_layers(env, task, data)
        if is_on_meta(task.model):  # it is never whole, so the callbacks' `setup` finds it sharded
            task.shard()
        if settings.checkpoint.trainable_only:
            task.frozen.note_as_built()
        learners: list[Learner] = []
        run = Run(env, config, task, learners, data, progress, fresh)
        self.hooks = hooks = Hooks(config, _build_callbacks(env, config, builder), run, task, data)
        hooks.setup()
        task.shard()
        data.refresh()
        ahead = config.settings.speed.fetch_ahead
        may_change = bool(hooks.callbacks) and not ahead
        if not env.hardware.is_cpu and ahead is not False and data.can_fetch_ahead(may_change=may_change):
            data.upload_ahead = env.hardware.place_batch
        by_turn = parameters_by_turn(config, task.model, task.forward)
        for turn, own in by_turn.items():
            learners.append(_build_learner(env, config, builder, task, monitor.mode, turn, own))
        self.learner = learners[0]
        taken = {id(named.parameter) for own in by_turn.values() for named in own}
        task.in_no_turn = {name: one for name, one in task.model.named_parameters() if id(one) not in taken}

        # What runs them.
        splitter = Splitter(env, settings.memory.split, task.model, progress)
        self.step = Step(env, settings, task, learners, splitter, metrics, hooks, progress)
        self.evaluator = Evaluator(
            env, task, learners, splitter, data, metrics, hooks.models, hooks.after_batch
        )
        rates = [learner.rate for learner in learners]
        can = {"lr": any(rate.exists for rate in rates), "eval": bool(data.val)}
        actions = tuple(action for action in ACTIONS if can.get(action, True))
        self.planner = planner = Planner(
            env, data.train, progress, monitor, metrics.modes, actions, per_epoch
        )
        self.epochs = epochs = Epochs(
            env, data, self.evaluator, metrics, monitor, rates, hooks, progress, planner
        )

        # What watches, steers and saves them.
        self.guard = guard = Guard(env, task, self.step, data.train, progress)
        watches = settings.log.layers and env.ranks.leads and not env.ranks.shards
        self.layers = LayerWatch(
            task.model, progress, learners, env.reporter, on=watches, compiled=bool(settings.compile)
        )
        self.overrides = Overrides(
            env, config, task, learners, splitter, hooks.callbacks, planner, epochs, progress
        )
        overrides = weakref.proxy(self.overrides)  # a cycle would keep the model's memory after the run
        splitter.on_change = lambda: overrides.publish()
        self.state = JobState(
            env, task, data, hooks, learners, guard.health, monitor, epochs, progress, self.overrides
        )
        if settings.compile:
            compile_task(task, config, builder)

    @property
    def settings(self) -> Settings:
        """With what has been changed by hand."""
        return self.overrides.settings


def _build_data(env: Environment, config: Config, builder: Builder) -> Data:
    env.reporter.activity = "loading the data"
    with env.ranks.leader_first():
        env.seeder.reseed("build", "vars")
        builder.build_vars()
        return DataBuilder(config, builder, env.seeder, env.hardware.device, env.ranks, env.warn).build()


def _build_task(env: Environment, config: Config, builder: Builder, progress: Progress) -> Task:
    settings = config.settings
    env.seeder.reseed("build", "model")
    with env.hardware.default_device():
        model = builder.build(settings.model, "model")
    if not isinstance(model, nn.Module):
        raise config.error("model", f"must build a torch.nn.Module, not {type(model).__name__}")
    if is_on_meta(model):
        env.reporter.say("the model was built on the meta device, so each layer now initialises itself")
        if not env.ranks.shards:  # which does it as it goes
            materialise(model, env.seeder.reseed)
    env.hardware.place_module(model, move=not env.ranks.shards)  # the device may not hold it whole
    if kept := start_training(model):
        env.reporter.say(f"left in eval mode, as you built it: {text.some_of(kept, 2) or 'the model'}")
    recompute_layers(model, config, env.warn)
    env.ranks.prepare(model)
    builder.provide("model", model)

    loss = _build_callable(env, builder, settings.loss, "loss")
    step = _build_callable(env, builder, settings.step, "step")
    steps = {
        name: _build_callable(env, builder, turn.step, f"turns.{name}.step")
        for name, turn in settings.turns.items()
    }
    turns = Turns(steps, step, env.reporter.say) if steps else None
    if (call := turns or step) is None:
        try:
            call = DefaultStep(model, None if loss is None else adapt_loss(loss), settings.model_input)
        except ValueError as error:
            raise config.error("loss", str(error)) from None
    forward = Forward(model, call, (step, loss, *steps.values()), env.hardware, env.warn)
    return Task(
        env, model, loss, step, forward, progress, turns, bool(turns) or settings.memory.split == "auto"
    )


def _build_metrics(env: Environment, config: Config, builder: Builder) -> Metrics:
    specs = config.settings.metrics
    built = [_build_callable(env, builder, spec, f"metrics.{index}") for index, spec in enumerate(specs)]
    try:
        metrics = Metrics(built, specs)
    except ValueError as error:
        raise config.error("metrics", str(error)) from None
    of_the_loss = [metric.name for metric in metrics.evaluation if not metric.needs_output]
    if of_the_loss and config.settings.turns and config.settings.step is None:
        raise config.error("metrics", f"{of_the_loss[0]} follows from the loss, and each turn has its own")
    return metrics


def _build_callable(env: Environment, builder: Builder, spec: Any, key: str) -> Any:
    env.seeder.reseed("build", key)
    with env.hardware.default_device():
        built = None if spec is None else builder.build_callable(spec, key)
    if isinstance(built, nn.Module):
        env.hardware.place_module(built)
    return built


def _materialise_lazy_layers(env: Environment, task: Task, data: Data) -> None:
    if any(map(nn.parameter.is_lazy, [*task.forward.parameters(), *task.forward.buffers()])):
        batch = env.hardware.place_batch(data.train.first_batch())
        env.seeder.reseed("build", "lazy layers")
        task.evaluate(batch)


def _build_callbacks(env: Environment, config: Config, builder: Builder) -> dict[str, Any]:
    callbacks = {}
    for name, spec in config.settings.callbacks.items():
        env.seeder.reseed("build", "callbacks", name)
        callbacks[name] = builder.build(spec, f"callbacks.{name}")
    return callbacks


def _build_learner(
    env: Environment,
    config: Config,
    builder: Builder,
    task: Task,
    mode: Mode,
    turn: str | None,
    own: list[Named],
) -> Learner:
    env.seeder.reseed("build", "optimizer")
    held = {id(named.parameter) for named in own}
    parameters = {name: one for name, one in task.forward.named_parameters() if id(one) in held}
    groups = Groups(parameters, functools.partial(build_optimizer, config, builder, turn, own), env.warn)
    builder.provide("optimizer", groups.optimizer)
    schedule = Schedule(builder, groups.optimizer, mode, env.warn, turn)
    rate = LearningRate(groups.optimizer, schedule, [group.lr_scale for group in groups.settings])
    every = 1 if turn is None else config.settings.turns[turn].every
    return Learner(groups, rate, LossScale(config.settings.precision == "fp16"), turn, every)
