import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.callbacks.tools import (
    assert_equal,
    assert_resumes_exactly,
    assert_rewinds_exactly,
    copied_weights,
    near,
    ours,
    own,
    plain_steps,
    refusal,
)
from tests.engine.plain import assert_same_weights, plain_job
from tests.support.parts import net, points
from tests.support.training import small_job, train


def test_each_decay_equals_torchs_average_and_is_evaluated_beside_the_live_weights():
    inputs, labels = points(10, seed=1).tensors
    config, model = plain_job(
        batch_norm=True, data={"val": points(10, seed=1)}, callbacks={"ema": ours("EMA", decay=[0.5, 0.9])}
    )
    averages = {
        f"ema_{decay}": AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
        for decay in (0.5, 0.9)
    }
    for average in averages.values():
        average.update_parameters(model)
    for _ in plain_steps(model):
        for average in averages.values():
            average.update_parameters(model)
    run = train(config)

    assert_same_weights(run, model)
    for name, average in averages.items():
        counted = {"1.num_batches_tracked": torch.tensor(18)}
        torch.testing.assert_close(run.checkpoint()["models"][name], average.module.state_dict() | counted)
        assert run.values(f"val/{name}/loss")[18] == near(
            cross_entropy(average.eval()(inputs), labels).item()
        )


def test_warmup_and_final_weights_by_hand():
    config, model = plain_job(callbacks={"ema": ours("EMA", decay=0.6, warmup=True, final=True)})
    average = copied_weights(model)
    for step in plain_steps(model):
        decay = min(0.6, (1 + step) / (10 + step))
        average = {key: decay * average[key] + (1 - decay) * now for key, now in model.state_dict().items()}
    run = train(config)
    torch.testing.assert_close(run.weights(), average)
    assert_equal(run.checkpoint()["model"], model.state_dict())


def test_a_skipped_step_leaves_the_average_alone():
    config = small_job(step=own("poisoned", step=3), metrics=[], callbacks={"ema": ours("EMA", decay=0.5)})
    run = train(config, "checkpoint={every_steps: 1, keep: null}", "train.steps=4")
    second, third, fourth = (run.checkpoint(step)["models"]["ema"] for step in (2, 3, 4))
    assert_equal(second, third)
    assert not torch.equal(third["0.weight"], fourth["0.weight"])


def test_the_average_starts_from_weights_that_a_later_callback_sets():
    rule = {"init": "constant_", "val": 0.25}
    run = train(
        small_job(callbacks={"ema": ours("EMA"), "init": ours("Initialise", rules=[rule])}),
        "checkpoint.keep=null",
    )
    assert run.checkpoint(0)["models"]["ema"]["0.weight"].eq(0.25).all()


def test_half_precision_weights_are_averaged_in_full_precision():
    model = nn.Linear(4, 3).bfloat16()
    average, seen = model.weight.detach().double(), []

    class Spy:
        def step_end(self, run, applied):
            seen.append(run.model.weight.detach().double())

    def step(model, batch, context):
        return cross_entropy(model(batch[0].bfloat16()), batch[1])

    run = train(plain_job(model=model, step=step, callbacks={"ema": ours("EMA"), "spy": Spy()})[0])
    for weights in seen:
        average = 0.999 * average + 0.001 * weights
    assert_equal(run.checkpoint()["models"]["ema"]["weight"], average.bfloat16())


def test_an_average_can_pick_the_best_step_and_resumes_exactly():
    config = small_job(
        callbacks={"ema": ours("EMA", decay=[0.5, 0.9], warmup=True, final=True)},
        monitor="val/ema_0.5/loss",
        final_weights="best",
    )
    run = assert_resumes_exactly(config)
    assert_rewinds_exactly(config, run)
    losses = run.values("val/ema_0.5/loss")
    assert_equal(run.weights(), run.checkpoint(min(losses, key=losses.get))["models"]["ema_0.5"])


def test_two_callbacks_cannot_offer_models_of_one_name():
    class Offering:
        def models(self):
            return {"ema": copy.deepcopy(net())}

    assert "already called ema" in refusal(small_job(callbacks={"ema": ours("EMA"), "other": Offering()}))


@pytest.mark.parametrize("decay", [1, 0, 99.9, [], [0.9, 0.9]])
def test_a_senseless_decay_is_refused(decay):
    assert "decay" in refusal(small_job(callbacks={"ema": ours("EMA", decay=decay)}))
