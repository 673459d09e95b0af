"""Parameters that start or stop training in mid-run."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, StepLR

from tests.callbacks.tools import assert_resumes_exactly, assert_rewinds_exactly, ours, plain_steps
from tests.engine.plain import assert_same_weights, plain_job, sgd
from tests.support.parts import net
from tests.support.training import small_job, train


def first_frozen():
    model = net(dropout=0.2)
    model[0].requires_grad_(False)
    return model


class Release:
    def step_end(self, run, applied):
        if run.step == 5:
            run.model[0].requires_grad_(True)


class AddGroup:
    def step_end(self, run, applied):
        if run.step == 5:
            run.optimizer.add_param_group({"params": run.model[0].requires_grad_().parameters(), "lr": 0.02})


def by_dimensions(params, lr):
    params = list(params)
    vectors = {"params": [each for each in params if each.ndim == 1], "lr": lr / 2}
    return torch.optim.Adam([{"params": [each for each in params if each.ndim > 1]}, vectors], lr=lr)


def by_shape(params, lr):
    """What is released fits none of the groups that there are."""
    return torch.optim.SGD([{"params": [each], "lr": lr / len(each)} for each in list(params)[::-1]], lr=lr)


def frozen_job(callback=Release, **keys):
    config, twin = plain_job(callbacks={"release": callback()}, **keys)
    for model in (config["model"], twin):
        model[0].requires_grad_(False)
    return config, twin


def by_hand(model, optimizer, scheduler=None, at_step_5=lambda: None):
    for step in plain_steps(model, optimizer=optimizer):
        if step == 5:
            model[0].requires_grad_(True)
            at_step_5()
        if scheduler is not None and step % 6 == 0:
            scheduler.step()
    return model


@pytest.mark.parametrize("build", [torch.optim.Adagrad, torch.optim.RMSprop, by_dimensions, by_shape])
def test_it_trains_as_if_the_optimizer_had_held_it_all_along(build):
    config, model = frozen_job(optimizer={"_target_": build, "lr": 0.05}, scheduler="CosineAnnealingLR")
    optimizer = build(model.parameters(), lr=0.05)
    assert_same_weights(train(config), by_hand(model, optimizer, CosineAnnealingLR(optimizer, 3)), 1e-7)


def test_a_group_of_the_config_can_wait_for_it():
    config, model = frozen_job(groups={"first": {"match": "0.*", "lr": 0.01}})
    optimizer = sgd(model[4])
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
    assert_same_weights(train(config), by_hand(model, optimizer))


def filtering(params, lr):
    """Has a group for the first layer also while that is frozen."""
    params = list(params)
    groups = [[each for each in params if (len(each) == 8) == first] for first in (False, True)]
    return torch.optim.SGD([{"params": group} for group in groups], lr=lr, momentum=0.9)


@pytest.mark.parametrize(("build", "peaks"), [(filtering, [0.3, 0.003]), (by_shape, 0.1)])
def test_it_gets_its_own_groups_schedule_and_momentum(build, peaks):
    config, model = frozen_job(
        optimizer={"_target_": build, "lr": 0.1}, scheduler=ours("OneCycleLR", max_lr=peaks)
    )
    scheduler = OneCycleLR(optimizer := build(model.parameters(), 0.1), peaks, total_steps=18)
    for step in plain_steps(model, optimizer=optimizer):
        model[0].requires_grad_(step >= 5)
        if step < 18:
            scheduler.step()
    assert_same_weights(train(config), model, 1e-7)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(StepLR, {"step_size": 1, "gamma": 0.5}), (CosineAnnealingLR, {"T_max": 3, "eta_min": 0.01})],
)
def test_a_callback_can_add_a_group_itself(kind, arguments):
    config, model = frozen_job(AddGroup, scheduler=ours(kind.__name__, **arguments))
    optimizer = sgd(model[4])
    group = {"params": model[0].parameters(), "lr": 0.02}
    by_hand(model, optimizer, kind(optimizer, **arguments), lambda: optimizer.add_param_group(group))
    assert_same_weights(train(config), model, 1e-7)


@pytest.mark.parametrize(
    ("callback", "optimizer"), [(Release, "AdamW"), (Release, by_shape), (AddGroup, "AdamW")]
)
def test_it_resumes_and_rewinds_exactly(callback, optimizer):
    config = small_job(
        model={"_target_": first_frozen},
        callbacks={"release": {"_target_": callback}},
        optimizer={"_target_": optimizer, "lr": 0.01},
        scheduler="CosineAnnealingLR" if callback is AddGroup else ours("OneCycleLR", max_lr=0.05),
    )
    whole = assert_resumes_exactly(config, "checkpoint.keep=null", stops=(4, 5, 6, 9))
    assert_rewinds_exactly(config, whole)
    again = train(config, run_dir="again", at={5: "save", 9: "rewind 5"})  # released, but not yet taken in
    torch.testing.assert_close(again.weights(), whole.weights(), rtol=0, atol=0)
    assert not torch.equal(whole.weights()["0.weight"], whole.checkpoint(0)["model"]["0.weight"])


def test_an_optimizer_that_came_without_it_leaves_it_alone_and_says_so():
    config, model = frozen_job()
    run = train(config | {"optimizer": sgd(config["model"][4])})
    assert_same_weights(run, by_hand(model, sgd(model[4])))
    assert run.log.count("0.weight was released, but does not train") == 1


def test_an_optimizer_that_cannot_take_it_in_gives_advice_that_works():
    class FreezeFirst(Release):
        def start(self, run):
            run.model[0].requires_grad_(run.step >= 5)

    config, _ = frozen_job(optimizer=ours("LBFGS", max_iter=2))
    assert "freeze it in the callback's `start`" in train(config, run_dir="refused", code=2).ending.reason
    config, model = plain_job(optimizer=ours("LBFGS", max_iter=2), callbacks={"release": FreezeFirst()})
    before = copy.deepcopy(model[0].weight)
    assert not torch.equal(train(config).weights()["0.weight"], before)


def test_a_group_that_a_callback_added_keeps_its_rate_when_the_limit_is_raised():
    config = small_job(
        model={"_target_": first_frozen},
        callbacks={"add": {"_target_": AddGroup}},
        scheduler=ours("StepLR", step_size=2, gamma=0.9),
        train={"epochs": 3, "scheduler_interval": "step"},
    )
    train(config, "train.epochs=2", run_dir="raised")
    torch.testing.assert_close(
        train(config, run_dir="raised").weights(), train(config).weights(), rtol=0, atol=0
    )
