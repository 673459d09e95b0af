import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import (
    assert_equal,
    assert_resumes_exactly,
    copied_weights,
    near,
    ours,
    own,
    refusal,
)
from tests.engine.plain import assert_same_weights, batches, plain_job, sgd
from tests.support.training import small_job, train

RAMP = ours("Ramp", final=0.2, steps=4, after=1)


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 3))


class Spy:
    def __init__(self):
        self.weights, self.gradients = [], []

    def after_batch(self, run, batch, result, context):
        self.weights.append(copied_weights(run.model))

    def before_update(self, run):
        self.gradients.append(copy.deepcopy([parameter.grad for parameter in run.model.parameters()]))


def test_gradients_are_taken_at_noisy_weights_and_applied_to_the_clean_ones():
    spy, model, noisy = Spy(), wide(), wide()
    callbacks = {"noise": ours("WeightNoise", std=RAMP, ndim=2), "spy": spy}
    run = train(plain_job(model=wide(), callbacks=callbacks, train={"epochs": 1})[0])

    optimizer, deviations = sgd(model), [0, 0.05, 0.1, 0.15, 0.2, 0.2]
    for (inputs, labels), weights, std in zip(batches(), spy.weights, deviations, strict=True):
        assert (weights["0.weight"] - model[0].weight).std().item() == pytest.approx(std, rel=0.06)
        assert_equal(weights["0.bias"], model[0].bias.detach())
        noisy.load_state_dict(weights)
        gradients = torch.autograd.grad(cross_entropy(noisy(inputs), labels), list(noisy.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert_same_weights(run, model)
    assert list(run.values("noise/std").values()) == near(deviations)


def test_weight_noise_leaves_no_trace_in_a_skipped_step_and_spares_frozen_weights():
    spy = Spy()
    config = small_job(
        step=own("poisoned", step=3),
        metrics=[],
        groups={"first": {"match": "0.*", "frozen_until_epoch": 2}},
        callbacks={"noise": ours("WeightNoise", std=0.3), "spy": spy},
    )
    run = train(config, "checkpoint={every_steps: 1, keep: null}", "train.steps=3")
    assert_equal(run.checkpoint(2)["model"], run.checkpoint(3)["model"])
    assert_equal(spy.weights[0]["0.weight"], run.weights()["0.weight"])


def test_gradient_noise_decays_and_is_added_before_clipping():
    clean, noisy, model = Spy(), Spy(), wide()
    callbacks = {"clean": clean, "noise": ours("GradientNoise", std=0.1, match="0.*"), "noisy": noisy}
    run = train(plain_job(model=copy.deepcopy(model), callbacks=callbacks, train={"clip_norm": 1.0})[0])

    optimizer = sgd(model)
    for step, (before, after) in enumerate(zip(clean.gradients, noisy.gradients, strict=True), 1):
        std = (0.01 / step**0.55) ** 0.5
        assert run.values("noise/std")[step] == near(std)
        assert (after[0] - before[0]).std().item() == pytest.approx(std, rel=0.06)
        assert_equal(after[2:], before[2:])
        for parameter, gradient in zip(model.parameters(), after, strict=True):
            parameter.grad = gradient
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert_same_weights(run, model)


def test_both_resume_exactly():
    callbacks = {"weights": ours("WeightNoise", std=RAMP), "gradients": ours("GradientNoise", std=0.1)}
    assert_resumes_exactly(small_job(callbacks=callbacks))


@pytest.mark.parametrize(
    ("noise", "overrides", "reason"),
    [
        (ours("WeightNoise", std=-1), [], "std must be at least 0"),
        (ours("WeightNoise", std=RAMP | {"final": -1}), [], "std.final must be at least 0"),
        (ours("WeightNoise", std=0.1, types="Conv2d"), [], "callbacks.noise: no trainable parameter fits"),
        (ours("GradientNoise", std=0.1, decay=-1), [], "decay must be at least 0"),
        (ours("GradientNoise", std=0.1), ["optimizer=LBFGS"], "LBFGS compares several passes"),
    ],
)
def test_senseless_noise_is_refused(noise, overrides, reason):
    assert reason in refusal(small_job(callbacks={"noise": noise}), *overrides)
