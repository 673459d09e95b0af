import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support.parts import net, points
from tests.support.training import assert_identical, part, scripted, small_job, train
from tui_trainer.run.events import EpochEnded, Evaluated

SCORES = [1, 3, 2, 5, 4, 5, 4, 9, 9, 9]


def assert_weights_are_of(run, step):
    torch.testing.assert_close(run.weights(), run.checkpoint(step)["model"], rtol=0, atol=0)


def test_early_stopping_restores_the_best_weights_and_says_why():
    run = train(scripted(SCORES, stop={"patience": 3}, checkpoint={"keep": 1}))
    assert (run.status.state, run.status.step, run.status.best.step) == ("finished", 7, 4)
    assert "no better val/score in 3 evaluations" in run.log
    assert_weights_are_of(run, 4)
    assert torch.load(run.folder.best, weights_only=True)["step"] == 4
    assert not torch.equal(run.checkpoint()["model"]["0.weight"], run.weights()["0.weight"])


def test_patience_is_remembered_across_resumes_and_so_is_the_stop():
    config = scripted(SCORES, stop={"patience": 3})
    train(config, at={6: "quit"}, code=75)
    run = train(config)
    assert run.status.step == 7
    assert train(None, resume=run.path).ending is None
    assert train(None, "stop.patience=4", resume=run.path).status.step == 10


@pytest.mark.parametrize(("keys", "step"), [({}, 7), ({"final_weights": "best"}, 4)])
def test_final_weights(keys, step):
    assert_weights_are_of(train(scripted(SCORES[:7], **keys)), step)


def test_nan_is_never_the_best_and_blocks_no_later_value():
    run = train(scripted([math.nan, 1, math.nan, 2, math.inf]))
    assert (run.status.best.step, run.status.best.value) == (4, 2)


@pytest.mark.parametrize(
    ("stop", "step"),
    [({"target": 5}, 4), ({"target": 5, "min_epochs": 5}, 6), ({"patience": 1, "min_epochs": 4}, 5)],
)
def test_target_and_min_epochs(stop, step):
    assert train(scripted(SCORES, stop=stop)).status.step == step


def test_min_lr_looks_at_the_schedulers_own_rate():
    config = scripted(SCORES, scheduler={"_target_": "ExponentialLR", "gamma": 0.1}, stop={"min_lr": 1e-5})
    run = train(config, "train.warmup_steps=1000", at={1: "lr 0.001x"})
    assert run.status.step == 3
    assert "stop.min_lr" in run.status.reason


def test_the_test_set_scores_model_pt_once():
    config = small_job(final_weights="best", monitor={"name": "val/loss", "mode": "max"})
    run = train(config | {"data": config["data"] | {"test": part("points", count=9, seed=2)}})
    model, (inputs, labels) = net(batch_norm=True).eval(), points(9, seed=2).tensors
    model.load_state_dict(run.weights())
    assert run.status.best.step < 18
    assert run.values("test/loss") == {18: pytest.approx(cross_entropy(model(inputs), labels).item())}


def test_stop_ends_as_if_the_last_epoch_had_come_and_resume_goes_on_exactly():
    run = train(small_job(), at={8: "stop"})
    assert (run.status.state, run.status.step, run.status.epoch) == ("finished", 8, 1)
    assert list(run.values("val/loss")) == [6, 8]
    assert_weights_are_of(run, 8)
    assert train(small_job()).ending is None
    assert_identical(train(None, resume=run.path), train(small_job(), fresh=True))


def test_a_limit_that_ends_mid_epoch_can_be_raised_exactly():
    config = small_job(scheduler={"_target_": "ReduceLROnPlateau", "patience": 0}, train={"steps": 20})
    short = train(config, "train.steps=8", run_dir="run")
    assert [row.complete for row in short.events(EpochEnded)] == [True, False]
    assert_identical(train(config, run_dir="run"), train(config))


def test_an_evaluation_by_hand_changes_nothing():
    config = small_job(scheduler={"_target_": "ReduceLROnPlateau", "patience": 0}, stop={"patience": 2})
    asked, alone = train(config, at={2: "eval", 3: "eval", 4: "eval"}), train(config, fresh=True)
    assert [event.step for event in asked.events(Evaluated) if event.cause == "request"] == [2, 3, 4]
    assert asked.values("train/loss") == alone.values("train/loss")
    assert asked.status.best.value == alone.status.best.value


def test_ten_epochs_when_no_limit_is_given_and_else_the_first_limit():
    assert train(small_job(train={})).status.epoch == 10
    assert train(small_job(train={"epochs": 2, "steps": 100})).status.step == 12
    assert train(small_job(train={"epochs": 2, "steps": 7})).status.step == 7


def test_quit_after_minutes_leaves_with_75():
    run = train(small_job(quit_after_minutes=1e-6), code=75)
    assert (run.status.state, run.status.reason) == ("interrupted", "quit_after_minutes ran out")
    assert train(small_job()).path == run.path
