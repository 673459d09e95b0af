"""Optimizers that are made from the model, and not from parameters that we hand over."""

import pytest
import torch
from torch import nn

from tests.callbacks.tools import assert_resumes_exactly, ours, plain_loop, refusal
from tests.engine.jobs import replay
from tests.engine.plain import assert_same_weights, plain_job
from tests.support.parts import net
from tests.support.training import assert_identical, small_job, train, write_config

MODEL = {"_ref_": "model"}


def by_depth(network, lr, weight_decay=0.0):
    """Its optimizer's own default rate is not `lr`."""
    first, *others = (parameter for parameter in network.parameters() if parameter.requires_grad)
    groups = [{"params": others, "lr": lr, "weight_decay": weight_decay}, {"params": [first], "lr": lr / 4}]
    return torch.optim.SGD(groups, momentum=0.9)


class Configuring(nn.Sequential):
    def __init__(self):
        super().__init__(*net())

    def configure_optimizers(self, rate, weight_decay):
        return by_depth(self, rate, weight_decay)


METHOD = {"_target_": {"_ref_": "model.configure_optimizers"}, "rate": 0.1, "weight_decay": 0.01}
FACTORY = {"_target_": f"{__file__}:by_depth", "network": MODEL, "lr": 0.1, "weight_decay": 0.01}


@pytest.mark.parametrize("spec", [METHOD, FACTORY], ids=["method", "factory"])
def test_it_equals_a_plain_loop(spec):
    config, model = plain_job(optimizer=spec)
    (own := Configuring()).load_state_dict(model.state_dict())
    run = train(config | {"model": own})
    assert_same_weights(run, plain_loop(model, optimizer=by_depth(model, 0.1, 0.01)))
    assert set(run.values("lr").values()) == {0.1}


@pytest.mark.parametrize("spec", [METHOD, FACTORY], ids=["method", "factory"])
def test_it_resumes_and_replays_and_is_steered(spec):
    config = write_config(small_job(model=f"{__file__}:Configuring", optimizer=spec, scheduler="ConstantLR"))
    assert_resumes_exactly(config, stops=(4,))
    train(config, run_dir="steered", at={3: "set optimizer.weight_decay=0.03", 5: "quit"}, code=75)
    run = train(config, "train.epochs=4", run_dir="steered")
    groups = run.checkpoint()["state"]["optimizer"]["param_groups"]
    assert [group["weight_decay"] for group in groups] == pytest.approx([0.03, 0])
    assert_identical(replay(run), run)


@pytest.mark.parametrize("spec", [METHOD, FACTORY], ids=["method", "factory"])
def test_a_rate_that_is_set_is_the_first_groups(spec):
    run = train(small_job(model=Configuring, optimizer=spec), at={3: "set optimizer.lr=0.05"})
    assert list(run.values("lr").values())[2:4] == pytest.approx([0.1, 0.05])


def test_parameters_by_name_are_the_only_ones_that_train_and_the_log_says_so():
    last = {"_target_": {"_ref_": f"model.{len(net()) - 1}.parameters"}}
    config, model = plain_job(optimizer=ours("SGD", params=last, lr=0.1))
    run = train(config)
    assert_same_weights(run, plain_loop(model, optimizer=torch.optim.SGD(model[-1].parameters(), lr=0.1)))
    assert "leaves out the trainable 0.weight and 1 more, which will not train" in run.log


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"groups": {"bias": {"ndim": 1}}}, "optimizer: picks its parameters itself"),
        ({"optimizer": METHOD | {"lr": 1}}, "optimizer.lr: configure_optimizers takes no argument `lr`"),
        ({"optimizer": {"_target_": {"_ref_": "model.configure"}}}, "model has no `configure`"),
        ({"optimizer": {"_target_": {"_ref_": "model.state_dict"}}}, "must build a torch optimizer, not"),
        ({"optimizer": FACTORY | {"network": {"_target_": net}}}, "holds none of this model's parameters"),
        ({"model": {"_value_": "torch.nn.Identity"}, "folds": 2}, "model: each fold builds its own"),
    ],
)
def test_refusals(keys, message):
    assert message in refusal(small_job(model=Configuring, optimizer=METHOD) | keys)


def test_a_scheduler_that_is_named_as_a_value_gets_the_optimizer():
    rates = train(small_job(scheduler={"_value_": "torch.optim.lr_scheduler.ConstantLR"})).values("lr")
    assert rates == train(small_job(scheduler="ConstantLR"), run_dir="built").values("lr")
