"""Settings that bear on a scheduler through others."""

import pytest

from tests.engine.jobs import replay
from tests.support.training import assert_identical, small_job, train

ONE_CYCLE = {"_target_": "OneCycleLR", "max_lr": "${optimizer.lr}"}
CYCLIC = {"_target_": "CyclicLR", "base_lr": "${optimizer.lr}", "max_lr": 0.1, "step_size_up": 4}


def rates_of(run):
    return list(run.values("lr").values())


@pytest.mark.parametrize("scheduler", [ONE_CYCLE, CYCLIC], ids=["OneCycleLR", "CyclicLR"])
@pytest.mark.parametrize("live", [True, False], ids=["live", "relaunched"])
def test_a_scheduler_that_takes_its_rate_from_the_optimizers_is_not_scaled_twice(scheduler, live):
    config, changed = small_job(scheduler=scheduler), ["optimizer.lr=0.03"]
    train(config, run_dir="run", at={7: [f"set {changed[0]}"] * live + ["quit"]}, code=75)
    run = train(config, *changed * (not live), run_dir="run", at={9: "rewind 6"})
    before, after = train(config, run_dir="before"), train(config, *changed, run_dir="after")
    assert rates_of(run) == rates_of(before)[:6] + rates_of(after)[6:]
    assert_identical(replay(run), run)


def test_both_changed_at_once_count_once_and_a_later_optimizer_lr_scales_as_ever():
    config = small_job(scheduler=ONE_CYCLE | {"max_lr": 0.1})
    run = train(config, at={4: "set optimizer.lr=0.02 scheduler.max_lr=0.2", 9: "set optimizer.lr=0.01"})
    factors = [1] * 4 + [2] * 5 + [1] * 9
    plain = rates_of(train(config, run_dir="plain"))
    assert rates_of(run) == pytest.approx([rate * by for rate, by in zip(plain, factors, strict=True)])


@pytest.mark.parametrize(
    ("limit", "added"), [({"steps": 18}, "train.epochs=3"), ({}, "train.steps=60")], ids=["steps", "epochs"]
)
@pytest.mark.parametrize("live", [True, False], ids=["live", "relaunched"])
def test_another_kind_of_limit_does_not_change_what_a_scheduler_counts(limit, added, live):
    config = small_job(scheduler="CosineAnnealingLR", train=limit)
    train(config, run_dir="run", at={7: [f"set {added}"] * live + ["quit"]}, code=75)
    run = train(config, *[added] * (not live), run_dir="run")
    assert_identical(run, train(config, run_dir="plain"))
