"""Other people's schedulers: those that hold others, or must be told the epoch, the step or the score."""

import pytest
from torch.optim import lr_scheduler

from tests.callbacks.tools import assert_resumes_exactly, refusal
from tests.engine.ordinary_parts import Told, WarmUpThen
from tests.support.training import scripted, small_job, train


class Stateless:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class ByCount(Stateless):
    def step(self, global_step):
        self.optimizer.param_groups[0]["lr"] = 0.01 / (1 + global_step)


class ByScore(Stateless):
    def step(self, metrics):
        self.optimizer.param_groups[0]["lr"] *= metrics


class Holder(Stateless):
    """Its own state leaves out that of the scheduler inside, and includes a function and the optimizer."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.inner, self.shape = [lr_scheduler.StepLR(optimizer, 5, 0.5)], lambda rate: 0.99 * rate

    def step(self):
        self.inner[0].step()
        self.optimizer.param_groups[0]["lr"] = self.shape(self.optimizer.param_groups[0]["lr"])

    def state_dict(self):
        return {"shape": self.shape, "optimizer": self.optimizer}

    def load_state_dict(self, state):
        vars(self).update(state)


def in_sequence(optimizer):
    return lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer), WarmUpThen(optimizer)], [3]
    )


def job(scheduler, interval="step", **arguments):
    config = small_job(scheduler={"_target_": scheduler, **arguments})
    return config | {"train": {"epochs": 3, "scheduler_interval": interval}}


@pytest.mark.parametrize(
    ("config", "factor"),
    [
        (job(ByCount), lambda done: 1 / (1 + done)),
        (job(ByCount, "epoch"), lambda done: 1 / (1 + done // 6)),
        (job(Told, "auto", in_epochs=True), lambda done: 1 / (1 + done // 6)),
        (job(Told, "step", in_epochs=True), lambda done: 1 / (1 + done // 6)),
        (job(Told, "auto", in_epochs=False), lambda done: 0.9**done),
        (job(Holder), lambda done: 0.99**done * 0.5 ** (done // 5)),
    ],
)
def test_its_rates_are_right_also_after_a_resume_and_with_a_raised_limit(config, factor):
    assert_resumes_exactly(config)
    rates = train(config, "train.epochs=4", run_dir="broken").values("lr")
    assert list(rates.values()) == pytest.approx([0.01 * factor(done) for done in range(24)])


def test_one_that_holds_another_resumes_inside_a_third():
    assert_resumes_exactly(job(in_sequence))


def test_one_that_takes_the_score_gets_each_once_also_when_it_is_built_anew():
    config = scripted([0.5, 0.2, 0.1, 0.3], scheduler={"_target_": ByScore})
    train(config, "train.epochs=2", run_dir="run")
    rates = train(config, run_dir="run").values("lr")
    assert list(rates.values()) == pytest.approx([0.01, 0.005, 0.001, 0.0001])


def test_one_that_needs_something_else_is_refused_before_training():
    class Unknown(Stateless):
        def step(self, temperature):
            pass

    assert "its step needs `temperature`" in refusal(job(Unknown))


def test_one_that_takes_only_the_score_acts_right_after_each_evaluation():
    run = train(job(ByScore), "evaluation.every_steps=2")
    rates, scores = run.values("lr"), run.values("val/loss")
    assert [rates[2], rates[3], rates[5]] == pytest.approx(
        [0.01, 0.01 * scores[2], 0.01 * scores[2] * scores[4]]
    )
