"""Settings that change in the running job."""

import pytest

from tests.engine.jobs import fault, weighted
from tests.support.training import assert_identical, scripted, small_job, train

JOB = small_job(loss=weighted(fit=1.0), scheduler={"_target_": "StepLR", "step_size": 1, "gamma": 0.5})


@pytest.mark.parametrize(
    "pair",
    [
        "optimizer.lr=0.005",
        "optimizer.weight_decay=0.5",
        "train.clip_norm=0.1",
        "train.clip_value=0.01",
        "train.epochs=4",
        "train.steps=11",
        "train.warmup_steps=9",
        "loss.weights.margin=3",
        "scheduler.gamma=0.25",
        "evaluation.every_steps=4",
    ],
)
def test_a_setting_acts_as_if_the_config_had_said_so_and_survives_the_original_command(pair):
    train(JOB, at={3: [f"set {pair}", "rewind 0"], 5: "quit"}, code=75)
    run = train(JOB)
    assert run.path.name == "001" and list(run.status.settings) == [pair.partition("=")[0]]
    assert_identical(run, train(JOB, pair))
    assert run.history() != train(JOB, run_dir="plain").history()


def test_patience_and_checkpoint_intervals():
    config = scripted([5, 4, 4, 4, 4, 4, 4, 4, 4], checkpoint={"every_epochs": None, "keep": None})
    run = train(config, at={2: "set stop.patience=6 checkpoint.every_steps=3"})
    assert "stop.patience" in run.status.reason
    assert run.folder.checkpoint_steps() == [0, 1, 3, 6, 7]


def test_rates_by_value_by_factor_and_undone():
    rates = train(small_job(), at={2: "lr 1e-4", 4: "lr 2x", 6: "lr undo", 8: "lr undo"}).values("lr")
    assert [rates[step] for step in (2, 3, 5, 7, 9)] == pytest.approx(
        [0.01, 1e-4, 2e-4, 1e-4, 0.01], rel=1e-12
    )


def test_a_bad_value_is_refused_and_training_goes_on_unchanged():
    refusals = {
        "set optimizer.lr=-1": "above 0",
        "set optimizer.lr=0": "above 0",
        "set optimizer.lr=nan": "finite",
        "set optimizer.lr=null": "finite",
        "set optimizer.weight_decay=-0.1": "negative",
        "set train.clip_norm=-1": "train.clip_norm",
        "set train.epochs=2.5": "train.epochs",
        "set train.clip_nrom=1": "train.clip_norm",
        "set data.batch_size=8": "cannot change",
        "set model._target_=os.system": "cannot change",
        "set train.clip_norm=${env:HOME}": "finite",
        "set scheduler.gama=0.1": "gamma",
        "set scheduler.gamma=-1": "negative",
        "set scheduler.gamma=1e200": "range",
        "set scheduler.step_size=0": "above 0",
        "set loss.weights.margin=5 loss.weights.other=1": "no term",
        "set train.epochs=9 optimizer.weight_decay=1 stop.patience=0": "stop.patience",
        "set stop.wait_for=nobody": "no callback",
        "lr undo": "no change",
    }
    run = train(JOB, at={14: list(refusals)})
    assert [command for command, ok, _ in run.answers() if not ok] == list(refusals)
    assert [(command, text) for command, _, text in run.answers() if refusals[command] not in text] == []
    assert run.status.settings == {}
    assert_identical(run, train(JOB, run_dir="plain"))


@pytest.mark.parametrize(
    ("keys", "pair", "words"),
    [
        ({}, "loss.weights.fit=2", "WeightedLoss"),
        ({}, "scheduler.gamma=0.5", "no scheduler"),
        ({}, "evaluation.quick_every_steps=2 nan.max_in_a_row=0", "nan.max_in_a_row"),
        ({"optimizer": {"_target_": "Rprop"}}, "optimizer.weight_decay=0.1", "no weight decay"),
    ],
)
def test_a_setting_that_this_job_does_not_have_is_refused(keys, pair, words):
    ((_, ok, text),) = train(small_job(**keys), "train.steps=3", at={2: f"set {pair}"}).answers()
    assert not ok and words in text


def test_a_key_that_the_config_changes_follows_the_config_and_the_others_stay():
    train(JOB, run_dir="run", at={3: "set train.clip_norm=0.1 train.epochs=4", 5: "quit"}, code=75)
    run = train(JOB, "train.clip_norm=0.3", run_dir="run")
    assert run.status.settings == {"train.epochs": 4}
    twin = train(JOB, at={3: "set train.clip_norm=0.1 train.epochs=4", 5: "set train.clip_norm=0.3"})
    assert_identical(run, twin)


def test_a_loss_weight_that_the_config_drops_is_one_again():
    train(JOB, "loss.weights.margin=3", run_dir="run", at={5: "quit"}, code=75)
    run = train(JOB, run_dir="run", at={7: "rewind 5"})
    assert list(run.values("train/weight/margin").values()) == [3] * 5 + [1] * 13


def test_a_scheduler_that_fails_while_it_is_wound_forward_is_left_as_it_was():
    config = small_job(
        scheduler=fault("reciprocal", pole=9), train={"epochs": 3, "scheduler_interval": "epoch"}
    )
    run = train(config, at={14: "set scheduler.pole=1"})
    assert not run.answers()[0][1]
    assert_identical(run, train(config, run_dir="plain"))
