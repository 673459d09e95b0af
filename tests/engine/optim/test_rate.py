import warnings

import pytest
import torch
from torch.optim import lr_scheduler

from tests.support.training import scripted, small_job, train

LINEAR = {"_target_": "LinearLR", "total_iters": 5}
EXPONENTIAL = {"_target_": "ExponentialLR", "gamma": 0.9}
SCHEDULERS = {
    "ChainedScheduler": {"schedulers": [LINEAR, EXPONENTIAL]},
    "ConstantLR": {"total_iters": 9},
    "CosineAnnealingLR": {"T_max": 18},
    "CosineAnnealingWarmRestarts": {"T_0": 5},
    "CyclicLR": {"base_lr": 0.001, "max_lr": 0.02, "step_size_up": 4},
    "ExponentialLR": {"gamma": 0.9},
    "LambdaLR": {"lr_lambda": lambda tick: 1 / (1 + tick)},
    "LinearLR": {"total_iters": 12},
    "MultiStepLR": {"milestones": [3, 12]},
    "MultiplicativeLR": {"lr_lambda": lambda tick: 0.9},
    "OneCycleLR": {"max_lr": 0.02, "total_steps": 18},
    "PolynomialLR": {"total_iters": 20, "power": 2},
    "SequentialLR": {"schedulers": [LINEAR, EXPONENTIAL], "milestones": [5]},
    "StepLR": {"step_size": 4},
}


def by_hand(spec, optimizer):
    arguments = {key: value for key, value in spec.items() if key != "_target_"}
    if "schedulers" in arguments:
        arguments["schedulers"] = [by_hand(nested, optimizer) for nested in arguments["schedulers"]]
    return getattr(lr_scheduler, spec["_target_"])(optimizer=optimizer, **arguments)


def torch_rates(spec, ticks):
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], lr=0.01)
    rates = []
    with warnings.catch_warnings(action="ignore"):
        scheduler = by_hand(spec, optimizer)
        for _ in range(ticks):
            rates.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
    return rates


def rates_of(run):
    return list(run.values("lr").values())


def test_every_scheduler_of_torch_is_covered():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_halved_rate_holds_under_each_scheduler_and_across_a_resume(name):
    spec = {"_target_": name, **SCHEDULERS[name]}
    config = small_job(scheduler=spec, train={"epochs": 3, "scheduler_interval": "step"})
    left = train(config, run_dir="run", at={4: "lr 0.5x", 8: "quit"}, code=75)
    expected = [rate * (1 if step <= 4 else 0.5) for step, rate in enumerate(torch_rates(spec, 18), 1)]
    assert left.status.lr == expected[8]
    assert rates_of(train(config, run_dir="run")) == expected


def test_plateau_follows_a_rising_monitor_and_keeps_the_manual_factor_across_a_resume():
    config = scripted(
        [1, 2, 3, 3, 3, 4, 4, 4, 4], scheduler={"_target_": "ReduceLROnPlateau", "patience": 1, "factor": 0.1}
    )
    train(config, at={2: "lr 0.5x", 4: "quit"}, code=75)
    assert rates_of(train(config)) == pytest.approx([1e-2] * 2 + [5e-3] * 3 + [5e-4] * 3 + [5e-5])


def test_warm_up_multiplies_the_schedulers_rate():
    run = train(small_job(scheduler=EXPONENTIAL), "train.warmup_steps=8")
    expected = [0.01 * 0.9 ** ((step - 1) // 6) * min(1, step / 8) for step in range(1, 19)]
    assert rates_of(run) == pytest.approx(expected, rel=1e-12)


def test_a_rate_that_is_set_is_the_next_steps_also_during_warm_up():
    run = train(small_job(scheduler=EXPONENTIAL), "train.warmup_steps=8", at={6: "lr 1e-4"})
    assert run.values("lr")[7] == pytest.approx(1e-4, rel=1e-12)
    assert run.values("lr")[8] == pytest.approx(1e-4 * 8 / 7, rel=1e-12)


def test_a_changed_optimizer_lr_scales_the_rate():
    config = small_job(scheduler=EXPONENTIAL)
    train(config, run_dir="run", at={2: "lr 0.5x", 7: "quit"}, code=75)
    run = train(config, "optimizer.lr=0.04", run_dir="run")
    assert run.values("lr")[8] == pytest.approx(0.04 * 0.9 * 0.5)
    assert "optimizer.lr changes from 0.01 to 0.04" in run.log


@pytest.mark.parametrize(
    ("spec", "limit", "length", "steps_per_tick"),
    [
        ({"_target_": "CosineAnnealingLR"}, {"epochs": 3}, {"T_max": 3}, 6),
        ({"_target_": "CosineAnnealingLR"}, {"steps": 18}, {"T_max": 18}, 1),
        ({"_target_": "OneCycleLR", "max_lr": 0.1}, {"epochs": 3}, {"total_steps": 18}, 1),
    ],
)
def test_the_interval_and_the_length_follow_from_the_run(spec, limit, length, steps_per_tick):
    expected = torch_rates(spec | length, 18 // steps_per_tick)
    run = train(small_job(scheduler=spec, train=limit))
    assert rates_of(run) == [rate for rate in expected for _ in range(steps_per_tick)]
    assert "schedule has ended" not in run.log


def test_past_its_end_a_schedule_holds_its_last_rate():
    spec = {"_target_": "OneCycleLR", "max_lr": 0.1, "total_steps": 10}
    run, expected = train(small_job(scheduler=spec)), torch_rates(spec, 10)
    assert rates_of(run) == expected + expected[-1:] * 8
    assert run.log.count("the schedule has ended") == 1


def test_a_raised_limit_stretches_a_schedule_without_a_length():
    config = small_job(scheduler="CosineAnnealingLR")
    train(config, run_dir="run")
    run = train(config, "train.epochs=6", run_dir="run")
    assert rates_of(run)[18::6] == torch_rates({"_target_": "CosineAnnealingLR", "T_max": 6}, 6)[3:]


def test_a_table_gives_absolute_rates_by_epoch():
    run = train(small_job(scheduler={"_target_": "RateTable", "rates": {1: 0.1, 3: 0.002}}))
    assert rates_of(run) == [0.1] * 12 + [0.002] * 6


def test_lambda_lr_must_state_its_interval():
    run = train(small_job(scheduler={"_target_": "LambdaLR", **SCHEDULERS["LambdaLR"]}), code=2)
    assert "train.scheduler_interval" in run.ending.reason
