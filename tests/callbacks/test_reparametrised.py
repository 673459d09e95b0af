"""The built-in techniques on layers that compute their weights, move them, or stay in eval mode."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

from tests.callbacks.tools import (
    assert_equal,
    assert_resumes_exactly,
    copied_weights,
    near,
    ours,
    plain_steps,
)
from tests.engine.plain import assert_same_weights, plain_job
from tests.support.parts import net, points
from tests.support.training import assert_identical, small_job, train

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")

VAL = points(10, seed=1)


class Moving(nn.Module):
    """Puts its weights in new storage at each call, as an RNN on CUDA does when it flattens them."""

    def forward(self, layer, inputs):
        with torch.no_grad():
            layer.weight.set_(layer.weight.clone())


def keeping_a_result(layer):
    layer.register_forward_hook(
        lambda layer, inputs, output: setattr(layer, "seen", SimpleNamespace(all=[output]))
    )
    layer(torch.ones(4))


KINDS = {
    "old weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "parametrize": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "new storage": lambda layer: layer.register_forward_pre_hook(Moving()),
    "keeps a result": keeping_a_result,
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def built(kind):
    torch.manual_seed(3)
    model = net()
    KINDS[kind](model[0])
    return model


def averaged(average, model, decay):
    for name, parameter in model.named_parameters():
        average[name] = decay * average[name] + (1 - decay) * parameter.detach()


@each_kind
def test_an_average_equals_one_by_hand_and_is_what_gets_scored(kind):
    model = built(kind)
    average = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for _ in plain_steps(model):
        averaged(average, model, 0.8)
    model.load_state_dict(average, strict=False)
    callbacks = {"ema": ours("EMA", decay=0.8, final=True)}
    run = train(plain_job(model=built(kind), data={"val": VAL}, callbacks=callbacks)[0])
    assert_same_weights(run, model, 1e-5)
    inputs, labels = VAL.tensors
    assert run.values("val/ema/loss")[18] == near(
        functional.cross_entropy(model.eval()(inputs), labels).item()
    )


@each_kind
def test_all_techniques_together_resume_exactly(kind):
    callbacks = {
        "ema": ours("EMA", decay=0.8, final=True),
        "weights": ours("WeightNoise", std=0.05),
        "gradients": ours("GradientNoise", std=0.05),
        "probe": ours("Probe", layer="0", outputs=3),
    }
    loss = ours("Distillation", teacher=ours(built, kind=kind))
    config = small_job(model=ours(built, kind=kind), loss=loss, callbacks=callbacks, train={"epochs": 2})
    assert_resumes_exactly(config, stops=[8])


@each_kind
def test_weight_noise_leaves_no_trace_in_the_weights(kind):
    model = built(kind)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    callbacks = {"noise": ours("WeightNoise", std=0.1)}
    config, _ = plain_job(model=model, optimizer=ours("SGD", lr=0), train={"epochs": 1}, callbacks=callbacks)
    weights = train(config).weights()
    assert_equal({name: weights[name] for name in before}, before)


def test_a_weight_that_is_pruned_in_mid_run_keeps_its_average():
    class Prune:
        def epoch_start(self, run):
            if run.epoch == 2:
                KINDS["prune"](run.model[0])

    config, model = plain_job(callbacks={"ema": ours("EMA", decay=0.8, final=True), "prune": Prune()})
    average = copied_weights(model)
    for step in plain_steps(model):
        averaged(average, model, 0.8)
        if step == 6:
            KINDS["prune"](model[0])
            average["0.weight_orig"] = average.pop("0.weight")
    torch.testing.assert_close(train(config).weights(), average | {"0.weight_mask": model[0].weight_mask})


def test_statistics_that_a_layer_assigns_anew_are_averaged():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("running_mean", torch.zeros(()))

        def forward(self, inputs):
            self.running_mean = self.running_mean + 1
            return inputs

    callbacks = {"ema": ours("EMA", decay=0.5)}
    run = train(plain_job(model=net().append(Centre()), callbacks=callbacks, train={"steps": 2})[0])
    assert run.checkpoint()["models"]["ema"]["5.running_mean"] == (0.5 * 1) * 0.5 + 0.5 * 2


def test_noise_reaches_a_layer_only_while_it_trains():
    seen = {}

    class Release:
        def epoch_start(self, run):
            run.model[0].requires_grad_(run.epoch == 2)
            self.clean = run.model[0].weight.clone()

        def after_batch(self, run, batch, result, context):
            seen.setdefault(run.epoch, not torch.equal(run.model[0].weight, self.clean))

    config, _ = plain_job(
        callbacks={"release": Release(), "noise": ours("WeightNoise", std=0.1, match="0.*")}
    )
    config["model"][0].requires_grad_(False)
    train(config)
    assert seen == {1: False, 2: True, 3: False}


def test_a_teachers_observer_stays_as_it_is():
    def observed():
        torch.manual_seed(0)
        return net().append(torch.ao.quantization.FakeQuantize())

    teacher = observed()
    before = copied_weights(teacher)
    whole = train(small_job(loss=ours("Distillation", teacher=teacher)), run_dir="whole")
    assert_equal(teacher.state_dict(), before)
    config = small_job(loss=ours("Distillation", teacher=ours(observed)))
    train(config, run_dir="pieces", at={8: "quit"}, code=75)
    assert_identical(whole, train(config, run_dir="pieces"))


def test_a_probe_leaves_a_layer_of_its_head_in_eval_mode():
    head = nn.Sequential(nn.BatchNorm1d(8).eval(), nn.BatchNorm1d(8), nn.Linear(8, 3))
    train(plain_job(data={"val": VAL}, callbacks={"probe": ours("Probe", layer="0", head=head)})[0])
    assert [int(norm.num_batches_tracked) for norm in head[:2]] == [0, 18]
