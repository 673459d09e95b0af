import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import (
    assert_equal,
    assert_resumes_exactly,
    assert_rewinds_exactly,
    ours,
    plain_loop,
    refusal,
)
from tests.engine.plain import assert_same_weights, batches, plain_job, sgd
from tests.support.training import small_job, train
from tui_trainer.run.events import ModelSummary

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
MUON = {"matrices": {"ndim": 2, "optimizer": ours("Muon", lr=0.02)}}


def test_groups_by_name_type_and_dimensions_have_their_own_rate_and_decay():
    groups = {
        "norms": {"types": "BatchNorm1d", "weight_decay": 0},
        "head": {"match": "4.*", "ndim": 2, "lr": 0.3},
        "biases": {"ndim": 1, "lr_scale": 0.5, "weight_decay": 0.2},
    }
    config, model = plain_job(
        batch_norm=True, groups=groups, optimizer=ours("SGD", lr=0.1, weight_decay=0.05)
    )
    by_hand = [
        {"params": [model[0].weight]},
        {"params": model[1].parameters(), "weight_decay": 0},
        {"params": [model[4].weight], "lr": 0.3},
        {"params": [model[0].bias, model[4].bias], "lr": 0.05, "weight_decay": 0.2},
    ]
    optimizer = torch.optim.SGD(by_hand, lr=0.1, weight_decay=0.05)
    assert_same_weights(train(config), plain_loop(model, optimizer=optimizer))


@needs_muon
def test_muon_for_matrices_and_adamw_for_the_rest_follow_one_schedule():
    config, model = plain_job(groups=MUON, optimizer=ours("AdamW", lr=0.01), scheduler="CosineAnnealingLR")
    optimizers = [
        torch.optim.Muon([model[0].weight, model[4].weight], lr=0.02),
        torch.optim.AdamW([model[0].bias, model[4].bias], lr=0.01, fused=True),
    ]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3) for optimizer in optimizers]
    for _ in range(3):
        for inputs, labels in batches():
            model.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            for optimizer in optimizers:
                optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_same_weights(train(config), model)


def test_a_frozen_group_joins_at_the_current_rate_times_its_scale():
    config, model = plain_job(
        groups={"first": {"match": "0.*", "frozen_until_epoch": 3, "lr_scale": 0.1}},
        scheduler=ours("StepLR", step_size=1, gamma=0.5),
    )
    run, optimizer = train(config, "checkpoint.keep=null"), sgd(model[4])
    model[0].requires_grad_(False)
    for rate in (0.1, 0.05, 0.025):
        optimizer.param_groups[0]["lr"] = rate
        if rate == 0.025:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": rate * 0.1})
        plain_loop(model, optimizer=optimizer, epochs=1)

    assert_same_weights(run, model)
    assert_equal(run.checkpoint(12)["model"]["0.weight"], run.checkpoint(0)["model"]["0.weight"])
    assert [summary.modules[0].frozen for summary in run.events(ModelSummary)] == [40, 0]


@needs_muon
@pytest.mark.parametrize(
    "scheduler", ["CosineAnnealingLR", ours("ReduceLROnPlateau", patience=0, threshold=0.9)]
)
def test_they_resume_exactly(scheduler):
    config = small_job(
        groups={"first": {"match": "0.*", "frozen_until_epoch": 2}} | MUON, scheduler=scheduler
    )
    assert_rewinds_exactly(config, assert_resumes_exactly(config))


def test_the_losss_own_parameters_can_form_a_group():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return cross_entropy(output * self.scale, target)

    twin = Tempered()
    config, model = plain_job(loss=Tempered(), groups={"scale": {"match": "loss.scale", "lr": 0.01}})
    optimizer = sgd(model)
    optimizer.add_param_group({"params": [twin.scale], "lr": 0.01})
    assert_same_weights(train(config), plain_loop(model, lambda x, y, _: twin(model(x), y), optimizer))


@pytest.mark.parametrize("limits", [{"clip_value": 0.05}, {"clip_value": 0.05, "clip_norm": 0.3}])
def test_clipping_equals_torchs(limits):
    config, model = plain_job(train=limits)

    def clip(*_):
        if "clip_norm" in limits:
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        nn.utils.clip_grad_value_(model.parameters(), 0.05)

    optimizer = sgd(model)
    optimizer.register_step_pre_hook(clip)
    assert_same_weights(train(config), plain_loop(model, optimizer=optimizer))


ONE_CYCLE = ours("OneCycleLR", max_lr=0.1)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (
            {"groups": {"a": {"match": "encoder.*"}}},
            "no trainable parameter is left for it; the first are 0.weight",
        ),
        ({"groups": {"a": {"match": "*", "frozen_until_epoch": 2}}}, "every parameter is frozen"),
        ({"groups": {"a": {"ndim": 2, "optimizer": "LBFGS"}}}, "LBFGS cannot work beside another"),
        (
            {"groups": {"a": {"ndim": 2, "lr": 0.5}}, "scheduler": ONE_CYCLE},
            "would replace this group's own rate",
        ),
        ({"groups": {"a": {"ndim": 2, "optimizer": "SGD"}}, "scheduler": ONE_CYCLE}, "cycle_momentum"),
        pytest.param({"groups": {"a": {"ndim": 1, "optimizer": "Muon"}}}, "2D parameters", marks=needs_muon),
    ],
)
def test_senseless_groups_are_refused(keys, reason):
    assert reason in refusal(small_job(**keys))
