"""The range test: its numbers, its suggestion and its command."""

import copy
import re

import numpy as np
import pytest
import torch

from tests.engine.jobs import fault
from tests.support.training import part, small_job, train, write_config
from tui_trainer.cli.find_lr import find_lr_command
from tui_trainer.config import load_config
from tui_trainer.engine.range_test import Point, suggest, sweep
from tui_trainer.errors import Refusal
from tui_trainer.launch.scratch import scratch_job

RATES = np.geomspace(1e-6, 1, 121)
DIGITS = small_job(
    data={"train": {"_target_": "Digits", "split": "train"}, "val": 0.2},
    model={"_target_": "MLP", "inputs": 64, "outputs": 10},
)


def find_lr(config, *words, low=1e-7, high=10.0, steps=200, ascii_only=False):
    return find_lr_command(
        [str(write_config(config)), *words], low=low, high=high, steps=steps, ascii_only=ascii_only
    )


def test_the_sweep_equals_a_hand_written_one_whatever_the_schedule():
    config = small_job(
        data={"train": part("points", count=20), "batch_size": 5, "shuffle": False},
        model=part("net"),
        optimizer={"_target_": "SGD", "lr": 0.1},
        groups={"last": {"match": ["4.*"], "lr_scale": 0.5}},
        scheduler={"_target_": "StepLR", "step_size": 1},
        train={"warmup_steps": 50},
    )
    with scratch_job(load_config([config])) as job:
        model, (inputs, labels) = copy.deepcopy(job.task.model), job.data.whole.tensors
        points = list(sweep(job, 1e-3, 1.0, 10))
    optimizer = torch.optim.SGD([{"params": model[index].parameters()} for index in (0, 4)])
    expected = []
    for step, rate in enumerate(np.geomspace(1e-3, 1.0, 10).tolist()):
        rows = slice(step % 4 * 5, step % 4 * 5 + 5)
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate, rate / 2
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows])).backward()
        optimizer.step()
        expected.append((rate, loss.item()))
    assert points == expected


@pytest.mark.parametrize("offset", [0, -10])
def test_the_suggestion_is_a_tenth_of_where_the_loss_is_lowest(offset):
    losses = offset + 2 - np.exp(-((np.log10(RATES) + 2) ** 2))
    suggestion = suggest(list(map(Point, RATES, losses)))
    assert (suggestion.rate, suggestion.at_end) == (1e-3, False)
    assert suggest(list(map(Point, RATES[:75], losses[:75]))).at_end


def test_noise_gives_no_suggestion():
    for seed in range(50):
        assert (
            suggest(list(map(Point, RATES, np.random.default_rng(seed).normal(2, 0.3, len(RATES))))) is None
        )


def test_the_suggested_rate_trains_well_and_nothing_is_left_behind(capsys, tmp_path):
    assert find_lr(DIGITS) == 0
    printed = capsys.readouterr().out
    assert re.search("[⠁-⣿]", printed) and " 1e-5 " in printed and "\x1b" not in printed
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]
    override = re.search(r"optimizer\.lr=\S+", printed)[0]
    runs = [train(DIGITS | {"seed": seed}, override, "train.epochs=10", fresh=True) for seed in range(4)]
    # One run's score moves by 0.02 with the processor's rounding alone.
    assert np.mean([run.status.metrics["val/accuracy"] for run in runs]) >= 0.94


def test_in_ascii_and_for_a_scheduler_with_its_own_peak(capsys):
    assert (
        find_lr(DIGITS | {"scheduler": {"_target_": "OneCycleLR", "max_lr": 1}}, steps=60, ascii_only=True)
        == 0
    )
    printed = capsys.readouterr().out
    assert printed.isascii() and "scheduler.max_lr=" in printed


def test_a_bad_sample_is_passed_over_and_a_hopeless_job_is_told_so(capsys):
    config = small_job(data={"train": fault("points", count=200, nan=[7]), "batch_size": 16})
    assert find_lr(config) == 0
    assert find_lr(config, high=1e-6, steps=30) == 1
    assert "did not fall" in capsys.readouterr().err
    assert find_lr(config, "data.batch_size=200") == 1
    assert "skipped" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"low": 0}, {"low": 20}, {"high": float("nan")}, {"steps": 1}])
def test_a_bad_range_is_refused(options):
    with pytest.raises(Refusal):
        find_lr(DIGITS, **options)


@pytest.mark.slow
def test_the_command(cli):
    config = write_config(DIGITS)
    assert "optimizer.lr=" in cli.run("find-lr", config, "--min", "1e-5", "--max", 1, "--steps", 60).stdout
    assert "Traceback" not in cli.run("find-lr", config, "model.inputs=-1", code=2).stderr


def slow_start(parameters, lr=None, learning_rate=None):
    first, *others = parameters
    rate = lr or learning_rate
    return torch.optim.SGD([{"params": [first], "lr": rate / 4}, {"params": others}], lr=rate)


def decaying_by_layer(optimizer):
    """As timm's schedulers apply its layer decay."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0.25, lambda _: 1.0])


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": {"_target_": slow_start, "lr": 0.1}},
        {"groups": {"first": {"match": "0.*", "lr_scale": 0.25}, "others": {"match": "*"}}},
        {"groups": {"bias": {"ndim": 1}}, "scheduler": {"_target_": decaying_by_layer}},
    ],
    ids=["factory", "groups", "scheduler"],
)
def test_the_rate_is_what_the_config_would_say_also_where_the_first_group_is_slower(keys):
    with scratch_job(load_config([small_job(train={"scheduler_interval": "step"}, **keys)])) as job:
        point = next(sweep(job, 1e-3, 1.0, 10))
        rates = [group["lr"] for group in job.learner.optimizer.param_groups]
    assert rates == pytest.approx([point.rate / 4, point.rate])


def test_the_suggestion_names_the_rate_as_the_optimizer_does(capsys):
    optimizer = {"_target_": f"{__file__}:slow_start", "learning_rate": 0.1}
    assert find_lr(DIGITS | {"optimizer": optimizer}, low=1e-3, steps=60) == 0
    assert "optimizer.learning_rate=" in capsys.readouterr().out
