"""The real schedulefree, the Adafactor of transformers and timm's schedulers, against plain loops."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import assert_resumes_exactly, near, ours, plain_loop, plain_steps
from tests.engine.plain import assert_same_weights, plain_job, sgd
from tests.support.parts import points
from tests.support.training import scripted, small_job, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_schedulefree(name):
    schedulefree = importlib.import_module("schedulefree")
    spec = ours(f"schedulefree.{name}", lr=0.05)
    config, model = plain_job(optimizer=spec, data={"val": points(10, 1)})
    run, optimizer = train(config), getattr(schedulefree, name)(model.parameters(), lr=0.05)
    optimizer.train()
    plain_loop(model, optimizer=optimizer)
    optimizer.eval()
    assert_same_weights(run, model)
    inputs, labels = points(10, 1).tensors
    assert run.values("val/loss")[18] == near(cross_entropy(model(inputs), labels).item())
    assert_resumes_exactly(small_job(optimizer=spec))


@pytest.mark.parametrize("arguments", [{}, {"warmup_init": True}, {"lr": 0.01, "relative_step": False}])
def test_adafactor(arguments):
    from transformers import Adafactor

    spec = ours("transformers.Adafactor", **arguments)
    config, model = plain_job(optimizer=spec)
    run = train(config)
    assert_same_weights(run, plain_loop(model, optimizer=Adafactor(model.parameters(), **arguments)))
    assert bool(run.values("lr")) == ("lr" in arguments)
    assert_resumes_exactly(small_job(optimizer=spec))


@pytest.fixture
def schedulers(monkeypatch):
    """Without timm's own `__init__`, which needs torchvision for its models."""
    if "timm" not in sys.modules:
        package = types.ModuleType("timm")
        package.__path__ = importlib.util.find_spec("timm").submodule_search_locations
        monkeypatch.setitem(sys.modules, "timm", package)
    return importlib.import_module("timm.scheduler")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("CosineLRScheduler", {"t_initial": 3, "warmup_t": 1, "warmup_lr_init": 0.001}),
        (
            "CosineLRScheduler",
            {"t_initial": 18, "warmup_t": 4, "warmup_lr_init": 0.001, "t_in_epochs": False},
        ),
        ("StepLRScheduler", {"decay_t": 1, "decay_rate": 0.5, "noise_range_t": 1}),
        ("PolyLRScheduler", {"t_initial": 18, "t_in_epochs": False}),
    ],
)
def test_timms_schedulers(schedulers, name, arguments):
    spec = ours(f"timm.scheduler.{name}", **arguments)
    config, model = plain_job(scheduler=spec)
    optimizer = sgd(model)
    scheduler = getattr(schedulers, name)(optimizer, **arguments)
    for step in plain_steps(model, optimizer=optimizer):
        scheduler.step_update(step)
        if step % 6 == 0:
            scheduler.step(step // 6)
    assert_same_weights(train(config), model)
    assert_resumes_exactly(small_job(scheduler=spec))


def test_timms_factory_which_returns_the_number_of_epochs_too(schedulers):
    made = ours("timm.scheduler.create_scheduler_v2", sched="cosine", num_epochs=3)
    named = ours("timm.scheduler.CosineLRScheduler", t_initial=3)
    rates = train(small_job(scheduler=made), "train.scheduler_interval=epoch").values("lr")
    assert rates == train(small_job(scheduler=named), run_dir="named").values("lr")


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_plateau_scheduler_gets_the_score_and_keeps_its_patience_over_a_resume(schedulers):
    scores = [0.5, 0.4, 0.4, 0.6, 0.5, 0.5, 0.5]
    config = scripted(scores, scheduler=ours("timm.scheduler.PlateauLRScheduler", patience_t=1))
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.01), []
    scheduler = schedulers.PlateauLRScheduler(optimizer, patience_t=1, mode="max")
    for epoch, score in enumerate(scores, 1):
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(epoch, score)
    assert list(assert_resumes_exactly(config, stops=(2, 5)).values("lr").values()) == expected
    assert len(set(expected)) == 3
