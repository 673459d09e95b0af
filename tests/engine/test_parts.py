"""The engine's parts, each built by hand from what it names, with no job and no run around it."""

import contextlib
import copy
import functools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support.parts import net, points
from tests.support.training import small_job
from tui_trainer.config import load_config
from tui_trainer.engine.accumulation import Accumulation
from tui_trainer.engine.checkpoints.checkpointer import Checkpointer
from tui_trainer.engine.checkpoints.file import Storage
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.control.serving import Control
from tui_trainer.engine.data.feed import LoaderOptions
from tui_trainer.engine.data.sets import Data, make_feed
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.evaluation.evaluator import Evaluator
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.evaluation.totals import Totals
from tui_trainer.engine.forward import BatchResult, Forward
from tui_trainer.engine.health.guard import Divergence, Guard
from tui_trainer.engine.inbox import Inbox
from tui_trainer.engine.optim.gradients import LossScale
from tui_trainer.engine.optim.groups import Groups
from tui_trainer.engine.optim.learner import Learner
from tui_trainer.engine.optim.optimizers import Built
from tui_trainer.engine.optim.rate import LearningRate, scale, undo
from tui_trainer.engine.optim.schedule import Length, Schedule
from tui_trainer.engine.outcome import Outcome
from tui_trainer.engine.overrides import Overrides
from tui_trainer.engine.parallel.ranks import Ranks, Wrapper
from tui_trainer.engine.plan import Planner, reason_to_stop
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.splitting import Splitter
from tui_trainer.engine.step import Step
from tui_trainer.engine.task import Task
from tui_trainer.engine.timing import Timer
from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.run import events
from tui_trainer.run.commands import ACTIONS, Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.write.reporter import Reporter


class Listener(Reporter):
    def __init__(self):
        super().__init__()
        self.events = []

    def emit(self, event, step=None):
        self.events.append(event)

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def config_of(*overrides):
    return load_config([small_job(optimizer={"_target_": "SGD", "lr": 0.1})], overrides)


def environment(ranks=None):
    reporter, ranks, cpu = Listener(), ranks or Ranks(), torch.device("cpu")
    hardware, inbox = Hardware(config_of().settings, cpu), Inbox(reporter, ranks, 0.0)
    return Environment(hardware, ranks, Seeder(0, cpu), RunFolder(Path.cwd()), reporter, inbox, Timer())


def task_of(env, model, progress):
    def step(model, batch, context):
        return cross_entropy(model(batch[0]), batch[1])

    return Task(env, model, None, step, Forward(model, step, (), env.hardware, print), progress)


def learner_of(module, config):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    groups = Groups(dict(module.named_parameters()), lambda _: Built(optimizer, []), print)
    rate = LearningRate(optimizer, Schedule(make_builder(config), optimizer, "min", print), [])
    (learner := Learner(groups, rate, LossScale(False))).configure(config, Length(18, 3, 6))
    return learner


def data_of(count=22):
    feed = functools.partial(make_feed, points(count), LoaderOptions(key="data", seed=0, batch_size=4))
    return Data(points(count), feed(), {"val": feed()}, {})


def no_callbacks():
    return mock.Mock(
        around_step=contextlib.nullcontext, before_update=None, sees_batches=False, take_logged=dict
    )


def step_of(env, model, learners, progress):
    task, splitter = task_of(env, model, progress), Splitter(env, 1, model, progress)
    return Step(
        env, config_of().settings, task, learners, splitter, Metrics([], []), no_callbacks(), progress
    )


def outcome_of(loss, skipped=None):
    (totals := Totals()).add_mean("loss", loss, 4)
    totals.count = totals.samples = 4
    return Outcome(None, totals, 1.0, 0.1, skipped, applied=skipped is None)


def test_the_rate_is_the_product_of_its_parts():
    config = config_of("scheduler={_target_: StepLR, step_size: 1, gamma: 0.5}", "train.warmup_steps=4")
    learner = learner_of(net(), config)
    learner.rate.after_epoch()
    scale([learner.rate], [learner.rate], 0.1)
    learner.rate.script(3, is_factor=True)
    learner.begin_step(2)
    assert learner.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5 * (2 / 4) * 0.1 * 3)
    undo([learner.rate], [learner.rate])
    assert learner.rate.at(4) == pytest.approx(0.1 * 0.5 * 3)


def test_learners_take_turns_and_each_sees_what_the_one_before_left():
    model, progress, data = net(), Progress(), data_of()
    twin, (inputs, labels) = copy.deepcopy(model), points()[:4]
    step = step_of(
        environment(), model, [learner_of(model[index], config_of()) for index in (0, 4)], progress
    )
    step.task.turns = mock.Mock()
    step.learners[0].turn, step.learners[1].turn = "first", "second"
    assert step(lambda: data.window(1, cycle=False)).applied and progress.step == 1
    for layer in (twin[0], twin[4]):
        twin.zero_grad()
        cross_entropy(twin(inputs), labels).backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_the_models_wrapper_can_be_replaced():
    calls = []

    class Noting(Wrapper):
        def accumulating(self, is_last):
            calls.append(is_last)
            return super().accumulating(is_last)

    model, data = net(), data_of()
    env = environment(type("Own", (Ranks,), {"wrap": lambda _, module: Noting(module)})())
    step_of(env, model, [learner_of(model, config_of())], Progress())(lambda: data.window(3, cycle=False))
    assert calls == [False, False, True]


def test_uneven_batches_weigh_by_their_counts():
    weight = torch.ones((), requires_grad=True)
    accumulation = Accumulation(
        environment(), config_of("train.accumulate=2").settings, [], LossScale(True), 1
    )
    for slope, count in ((2.0, 3), (6.0, 1)):
        accumulation.weigh(slope * weight, count, is_padding=False).backward()
        accumulation.add(BatchResult(torch.tensor(slope), count, count, None, None, {}))
    totals, norm, correction = accumulation.read(weight.grad.abs())
    assert (totals.loss, norm, float(weight.grad) * correction) == pytest.approx((3, 3, 3))


def test_the_evaluator_gives_the_mean_over_all_samples():
    env, model, data = environment(), net(), data_of()
    task, splitter = task_of(env, model, Progress()), Splitter(env, 1, model, Progress())
    evaluate = Evaluator(env, task, [], splitter, data, Metrics([], []), dict, mock.Mock())
    inputs, labels = points().tensors
    assert evaluate(data.val) == {"val/loss": pytest.approx(cross_entropy(model(inputs), labels).item())}


def test_the_guard_gives_up_at_the_end_of_a_streak():
    env, settings = environment(), config_of("nan.max_in_a_row=2").settings.nan
    guard = Guard(env, None, mock.Mock(learners=[mock.Mock(turn=None)]), None, Progress())
    for skipped in ("loss", None, "overflow", "loss"):
        guard.review(outcome_of(1.0, skipped), settings)
    with pytest.raises(Divergence, match="2 steps in a row"):
        guard.review(outcome_of(1.0, "gradient"), settings)
    assert [event.in_a_row for event in env.reporter.heard(events.Skipped)] == [1, 0, 1, 2]


def test_an_epoch_is_scored_and_closed_after_its_last_step():
    env, data, progress, monitor = environment(), data_of(8), Progress(), Monitor("val/loss", "min")
    config, rate = config_of("train.epochs=1"), mock.Mock()
    planner = Planner(env, data.train, progress, monitor, {}, ACTIONS, 2)
    epochs = Epochs(
        env,
        data,
        lambda _: {"val/loss": 0.5},
        Metrics([], []),
        monitor,
        [rate],
        no_callbacks(),
        progress,
        planner,
    )
    for loss in (1.0, 3.0):
        assert epochs.settled and reason_to_stop(config.settings, progress, monitor, rate) is None
        progress.end_step(len(data.window(1, cycle=False).draws))
        epochs.after_step(outcome_of(loss), config.settings)
    while not epochs.settled:
        epochs.settle(config)
    assert env.reporter.heard(events.EpochEnded)[0].values == {"lr": 0.1, "train/loss": 2.0, "val/loss": 0.5}
    assert (monitor.best_step, planner.plan(config.settings).total_steps) == (2, 2)
    assert reason_to_stop(config.settings, progress, monitor, rate).ended_by == "limit"


def overrides_of(env, progress):
    config, model = config_of(), net()
    planner = Planner(env, data_of().train, progress, Monitor("val/loss", "min"), {}, ACTIONS, 6)
    task, epochs = task_of(env, model, progress), SimpleNamespace(settled=True)
    learners, splitter = [learner_of(model, config)], Splitter(env, 1, model, progress)
    return Overrides(env, config, task, learners, splitter, {}, planner, epochs, progress)


def test_overrides_pass_whole_to_another_launch_and_a_refused_one_leaves_nothing():
    one, other = (overrides_of(environment(), Progress()) for _ in range(2))
    one.change({"optimizer.lr": 0.05})
    one.note_rollback(0)
    with pytest.raises(Refusal, match="no scheduler"):
        one.change({"optimizer.lr": 1.0, "scheduler.gamma": 0.5})
    other.take_over(one.as_event())
    assert (other.learners[0].rate.at(1), other.rollbacks) == (
        0.05 * other.settings.nan.rollback_lr_factor,
        1,
    )


def test_serving_answers_each_command_and_returns_what_the_loop_must_do():
    env, progress = environment(), Progress()
    overrides = overrides_of(env, progress)
    control = Control(env, overrides, None, {}, progress, None, None)
    assert control.serve() is None
    for command in (Command("lr", ("0.5x",)), Command("eval"), stop := Command("stop")):
        env.reporter.commands.put(command)
    assert control.serve() is stop
    assert [(answer.ok, answer.text) for answer in env.reporter.heard(events.Answered)] == [
        (True, "the rate went from 0.1 to 0.05"),
        (False, "there is no data.val to evaluate"),
    ]


def test_the_checkpointer_saves_each_position_once_through_any_storage():
    written = []

    class Noting(Storage):
        def write(self, path, checkpoint):
            written.append(checkpoint["step"])
            path.touch()

    def capture(_):
        info = {
            "step": state.position,
            "epoch": 0,
            "time": 0.0,
            "size": 0,
            "healthy": True,
            "best_step": None,
        }
        info |= {"value": None, "segment": 0, "seq": 0, "seconds": 0.0}
        return {"step": state.position, "model": {}, "info": info, "steered": {"rolled_back_to": None}}

    env, state = environment(), SimpleNamespace(parameters=set(), capture=capture, bulk=list)
    store, settings = Store(env.folder, env.reporter, Noting()), config_of("checkpoint.keep=2").settings
    with contextlib.closing(Checkpointer(env, store, state, lambda: settings.checkpoint)) as checkpointer:
        for state.position, state.is_milestone in ((0, True), (0, True), (1, False), (2, True), (3, False)):
            checkpointer.save_if_due()
        assert checkpointer.save_now() is None
    assert (written, env.folder.checkpoint_steps()) == ([0, 2, 3], [2, 3])
