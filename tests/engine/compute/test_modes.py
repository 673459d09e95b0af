"""Modes, buffers and frozen parameters stay as the user's code has them."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune

from tests.callbacks.tools import assert_equal, assert_resumes_exactly, assert_rewinds_exactly
from tests.engine.jobs import fault, planted
from tests.engine.plain import plain_job
from tests.support.training import assert_identical, scripted, small_job, train
from tui_trainer.engine.compute.modes import evaluating, start_training
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Diagnosed


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())


def with_adapter():
    """As peft leaves a pretrained model: frozen and in eval mode, around new layers that are neither."""
    pretrained = block().requires_grad_(False).eval()
    pretrained[0] = nn.Sequential(pretrained[0], nn.Linear(4, 4))
    return nn.Sequential(pretrained)


def in_eval_mode(model):
    return [name for name, layer in model.named_modules() if not layer.training]


@pytest.mark.parametrize(
    ("model", "staying"),
    [
        (block().eval(), []),
        (nn.Sequential(block().eval(), nn.Linear(4, 4)), []),
        (with_adapter(), ["0.0.0"]),
        (nn.Sequential(block().requires_grad_(False), nn.Linear(4, 4)), []),
        (nn.Sequential(block().requires_grad_(False).eval(), block()), ["0", "0.0", "0.1", "0.2"]),
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Dropout()), ["1"]),
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout().eval()), ["2"]),
    ],
    ids=["pretrained", "wrapped", "adapter", "only frozen", "frozen part", "norm", "dropout"],
)
def test_only_what_the_user_chose_stays_in_eval_mode(model, staying):
    assert start_training(model) == staying[:1]
    assert in_eval_mode(model) == staying
    with evaluating(model):
        assert not any(layer.training for layer in model.modules())
    assert in_eval_mode(model) == staying


def test_the_log_says_what_stays():
    config, _ = plain_job(batch_norm=True)
    config["model"][1].eval()
    run = train(config)
    assert "left in eval mode, as you built it: 1" in run.log
    assert not run.weights()["1.running_mean"].any()


class FreezeOnce:
    def step_end(self, run, applied):
        if run.step == 5:
            run.model[1].requires_grad_(False).eval()


def test_what_a_callback_switched_once_holds_after_a_resume_and_is_undone_by_a_rewind():
    config = small_job(
        callbacks={"freeze": {"_target_": FreezeOnce}}, checkpoint={"every_steps": 5, "keep": None}
    )
    whole = assert_resumes_exactly(config)
    assert_rewinds_exactly(config, whole)
    then, now = whole.checkpoint(5)["model"], whole.weights()
    assert_equal([then["1.weight"], then["1.running_mean"]], [now["1.weight"], now["1.running_mean"]])
    assert not torch.equal(then["0.weight"], now["0.weight"])


def observed():
    """The observer of quantisation-aware training follows its input in eval mode too."""
    return nn.Sequential(nn.LazyLinear(8), torch.ao.quantization.FakeQuantize(), nn.Linear(8, 3))


class Peek:
    def epoch_start(self, run):
        run.evaluate(run.example_batch())


def test_no_kind_of_evaluation_changes_a_buffer():
    quiet = small_job(model={"_target_": observed})
    busy = quiet | {
        "evaluation": {"at_start": True, "every_steps": 2, "quick_every_steps": 1},
        "checkpoint": {"keep": None},
        "callbacks": {"peek": {"_target_": Peek}, "ema": {"_target_": "EMA"}},
    }
    busy, quiet = train(busy, run_dir="busy", at={3: "eval"}), train(quiet, "data.val=null", run_dir="quiet")
    assert_equal(busy.weights(), quiet.weights())
    assert busy.checkpoint(0)["model"]["1.activation_post_process.min_val"].isinf()  # it has seen nothing


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 2
        self.register_buffer("table", torch.arange(2.0), persistent=False)

    def forward(self, rows):
        if len(rows) > self.length:
            self.length, self.table = len(rows), torch.arange(float(len(rows)))
        return rows + self.table[: len(rows)].reshape(-1, *[1] * (rows.ndim - 1))


def test_a_cache_that_grew_in_evaluation_goes_back_with_its_length():
    layer = Positions()
    with evaluating(layer):
        layer(torch.zeros(5))
    assert (layer.length, len(layer.table)) == (2, 2)
    assert layer(torch.zeros(4)).tolist() == [0, 1, 2, 3]


def penalised(model, batch, context):
    inputs = batch[0].clone().requires_grad_()
    loss = cross_entropy(model(inputs), batch[1])
    return loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()


def test_a_step_that_needs_gradients_in_evaluation_is_told_how_and_loses_nothing():
    state = {"follows_advice": False}

    def step(model, batch, context):
        with torch.enable_grad() if state["follows_advice"] else torch.set_grad_enabled(context.training):
            return penalised(model, batch, context)

    config = small_job(step=step, metrics=[])
    failed = train(config, run_dir="run", code=2)
    assert "torch.enable_grad()" in failed.ending.reason and failed.checkpoint()["step"] == 6
    state["follows_advice"] = True
    assert_identical(train(config, run_dir="run"), train(config, run_dir="whole"))


REPARAMETRISED = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized": parametrizations.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("kind", REPARAMETRISED)
def test_a_diagnosis_finds_the_samples_through_a_reparametrised_layer_and_changes_nothing(kind):
    def model():
        return nn.Sequential(REPARAMETRISED[kind](nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 3))

    config = planted(fault("points", nan=[9, 11]), {"_target_": model})
    run = train(config, run_dir="diagnosed")
    assert [(found.place, found.samples) for found in run.events(Diagnosed)] == [("input", [9, 11])]
    assert_identical(run, train(config, "nan.diagnose=false", run_dir="not"))


def test_a_model_that_changes_its_form_in_mid_run_gets_a_warning():
    class Prune:
        def epoch_end(self, run):
            prune.l1_unstructured(run.model[0], "weight", 0.1)

    run = train(small_job(callbacks={"prune": Prune()}))
    assert run.log.count("changed its form at 0.weight_mask") == 1


def dry(*_):
    return next(iter(()))


@pytest.mark.parametrize(
    "keys",
    [
        {"step": dry},
        {"loss": lambda output, target: dry()},
        {"metrics": [lambda output, target: dry()]},
        *({"callbacks": {"dry": type("Dry", (), {hook: dry})()}} for hook in ("after_batch", "epoch_end")),
    ],
    ids=["step", "loss", "metric", "after_batch", "epoch_end"],
)
def test_stop_iteration_in_the_users_code_is_an_error(keys):
    assert "StopIteration" in train(small_job(**keys), code=1).ending.reason


@pytest.mark.parametrize("hook", ["setup", "start", "step_end", "epoch_end"])
def test_a_model_that_a_callback_leaves_in_eval_mode_is_put_back(hook):
    sampler = type("Sampler", (), {hook: lambda self, run, *_: run.model.eval()})()
    run = train(small_job(callbacks={"sampler": sampler}), run_dir="sampled")
    assert_identical(run, train(small_job(), run_dir="plain"))
    assert run.log.count("is put back into training mode") == 1


def test_epoch_start_can_switch_the_whole_model_to_eval_mode():
    class Switch:
        def epoch_start(self, run):
            run.model.eval()

        def step_end(self, run, applied):
            pass

    whole = assert_resumes_exactly(small_job(callbacks={"switch": Switch()}))
    assert not whole.weights()["1.running_mean"].any()


def test_a_layer_that_is_replaced_after_setup_gets_a_warning():
    class Replace:
        def start(self, run):
            run.model[4] = nn.Linear(8, 3)

    assert "form at 4.bias: new parameters do not train" in train(small_job(callbacks={"it": Replace()})).log


def test_a_cache_that_grew_in_a_skipped_step_goes_back_with_its_length():
    run = train(planted(fault("points", nan=[0]), nn.Sequential(Positions(), nn.Linear(4, 3))))
    assert (run.status.state, run.status.skipped_steps) == ("finished", 1)


def test_putting_the_model_back_keeps_what_another_callback_froze():
    class Sample:
        def step_end(self, run, applied):
            run.model.eval()

        def epoch_end(self, run):
            run.model.eval()

    sampled = train(small_job(callbacks={"freeze": FreezeOnce(), "sample": Sample()}), run_dir="sampled")
    assert_identical(sampled, train(small_job(callbacks={"freeze": FreezeOnce()})))


def test_a_hook_on_a_gradient_in_evaluation_gets_the_same_advice():
    with pytest.raises(Refusal, match="enable_grad"), evaluating(layer := nn.Linear(1, 1)):
        layer(torch.ones(1)).register_hook(print)


def test_weights_that_no_longer_fit_are_not_loaded_in_part():
    class Prune:
        def epoch_start(self, run):
            if run.epoch == 2:
                prune.l1_unstructured(run.model[0], "weight", 0.1)

    config = scripted([0.9, 0.1, 0.1], callbacks={"prune": Prune()}, final_weights="best")
    run = train(config, at={3: "rewind 1"})
    assert "the best weights cannot be restored" in run.log and not run.answers()[0][1]
    assert_equal(run.weights(), run.checkpoint(3)["model"])
    assert_equal(run.weights(), train(config, "final_weights=last", run_dir="last").weights())
