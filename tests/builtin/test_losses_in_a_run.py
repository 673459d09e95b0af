import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.callbacks import parts
from tests.callbacks.tools import assert_resumes_exactly, near, ours, own, plain_loop, refusal
from tests.engine.plain import assert_same_weights, plain_job
from tests.support.parts import points
from tests.support.training import small_job, train

CROSS_ENTROPY = ours("CrossEntropyLoss")
TERMS = {"fit": CROSS_ENTROPY, "size": own("output_size")}
WEIGHTED = ours("WeightedLoss", terms=TERMS, weights={"size": ours("Ramp", final=0.5, steps=10)})
AUXILIARY = ours("AuxiliaryLoss", loss=CROSS_ENTROPY, weight=0.3)
SEQUENCE = ours("SequenceLoss", loss=CROSS_ENTROPY)
VAL = points(10, seed=1)


def accuracy(scores):
    return near((scores.argmax(1) == VAL.tensors[1]).float().mean().item())


def test_weighted_terms_are_logged_unweighted_beside_their_weights():
    config, model = plain_job(loss=WEIGHTED)
    run, sizes = train(config), {}

    def loss(inputs, labels, step):
        output = model(inputs)
        sizes[step] = output.square().mean().item()
        return cross_entropy(output, labels) + min(0.5, step / 20) * output.square().mean()

    assert_same_weights(run, plain_loop(model, loss), 1e-6)
    assert run.values("train/size") == near(sizes)
    assert run.values("train/weight/size") == near({step: min(0.5, step / 20) for step in sizes})


def test_a_weight_that_is_set_live_holds_from_the_next_step_and_over_a_resume():
    config = small_job(loss=WEIGHTED)
    train(config, at={2: "set loss.weights.size=0.75", 4: "quit"}, code=75)
    assert list(train(config).values("train/weight/size").values()) == near([0.05, 0.1] + [0.75] * 16)


def test_a_model_and_a_loss_may_take_the_whole_batch_and_name_the_terms():
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch[0])

    def terms(output, batch, context):
        return {
            "fit": cross_entropy(output, batch[1]),
            "copy": (output - batch[0][:, :3]).abs().mean() / context.epoch,
        }

    model = Whole(4, 3)
    run = train(plain_job(model=copy.deepcopy(model), model_input="batch", loss=terms)[0])

    def loss(inputs, labels, step):
        output = model([inputs])
        return cross_entropy(output, labels) + (output - inputs[:, :3]).abs().mean() / ((step + 5) // 6)

    assert_same_weights(run, plain_loop(model, loss), 1e-6)
    assert run.values("train/loss")[9] == near(run.values("train/fit")[9] + run.values("train/copy")[9])


def test_auxiliary_heads_count_in_training_and_the_first_alone_in_evaluation():
    model = parts.Heads()
    run = train(
        plain_job(model=copy.deepcopy(model), loss=AUXILIARY, data={"val": VAL}, metrics=["accuracy"])[0]
    )

    def loss(inputs, labels, step):
        main, side = model(inputs)
        return cross_entropy(main, labels) + 0.3 * cross_entropy(side, labels)

    assert_same_weights(run, plain_loop(model, loss), 1e-6)
    scores = model.eval()(VAL.tensors[0])
    assert run.values("val/loss")[18] == near(cross_entropy(scores, VAL.tensors[1]).item())
    assert run.values("val/accuracy")[18] == accuracy(scores)


def test_a_sequence_loss_is_the_sum_over_time():
    model = parts.Reader()
    run = train(
        plain_job(model=copy.deepcopy(model), loss=SEQUENCE, data={"val": VAL}, metrics=["accuracy"])[0]
    )

    def loss(inputs, labels, step=None):
        return sum(cross_entropy(scores, labels) for scores in model(inputs).unbind(1))

    assert_same_weights(run, plain_loop(model, loss), 1e-5)
    assert run.values("val/loss")[18] == near(loss(*VAL.tensors).item())
    assert run.values("val/accuracy")[18] == accuracy(model(VAL.tensors[0])[:, -1])


def test_a_class_weight_inside_a_wrapper_follows_the_precision():
    weighted = CROSS_ENTROPY | {"weight": ours("torch.tensor", _args_=[[1.0, 2.0, 3.0]])}
    config, model = plain_job(
        loss=ours("WeightedLoss", terms={"fit": weighted}), data={"val": VAL}, precision="fp64"
    )
    run = train(config)
    model.double().load_state_dict(run.weights())
    loss = cross_entropy(model(VAL.tensors[0].double()), VAL.tensors[1], torch.tensor([1.0, 2, 3]).double())
    assert run.values("val/loss")[18] == pytest.approx(loss.item(), rel=1e-12)


@pytest.mark.parametrize(
    "keys",
    [
        {"model": own("Heads"), "loss": AUXILIARY | {"loss": WEIGHTED}},
        {"model": own("Reader"), "loss": SEQUENCE},
    ],
)
def test_they_resume_exactly(keys):
    assert_resumes_exactly(small_job(**keys), stops=[4])


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (WEIGHTED | {"weights": {"sise": 1}}, "weights.sise belongs to no term"),
        (SEQUENCE | {"time_dim": 2}, "has no slices along 2"),
    ],
)
def test_what_only_the_first_batch_shows_is_refused_too(loss, reason):
    assert reason in refusal(small_job(loss=loss))
