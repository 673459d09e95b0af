import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import (
    assert_equal,
    assert_resumes_exactly,
    assert_rewinds_exactly,
    near,
    ours,
    own,
    plain_loop,
    refusal,
)
from tests.engine.plain import assert_same_weights, batches, plain_job
from tests.support.parts import points
from tests.support.training import part, small_job, train


def saved_head(run):
    return torch.load(run.path / "probes" / "probe.pt", weights_only=True)


def probe_step(head, optimizer, features, labels):
    optimizer.zero_grad()
    loss = cross_entropy(head(features.detach()), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize(("batch_size", "accumulate"), [(6, 1), (3, 2)])
def test_it_equals_a_head_trained_by_hand_on_the_layers_own_output(batch_size, accumulate):
    torch.manual_seed(0)
    model, head = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)), nn.Linear(8, 3)
    config, _ = plain_job(
        model=copy.deepcopy(model),
        data={"val": points(10, seed=1), "batch_size": batch_size},
        train={"accumulate": accumulate},
        callbacks={"ema": ours("EMA"), "probe": ours("Probe", layer="0", head=copy.deepcopy(head), lr=0.05)},
    )
    run, optimizer, losses = train(config), torch.optim.Adam(head.parameters(), 0.05), []

    def loss(inputs, labels, step):
        losses.append(probe_step(head, optimizer, model[0](inputs), labels))
        return cross_entropy(model(inputs), labels)

    assert_same_weights(run, plain_loop(model, loss, loader=batches(size=6)), 1e-6)
    torch.testing.assert_close(saved_head(run), head.state_dict())
    assert list(run.values("train/probe/loss").values()) == near(losses)
    inputs, labels = points(10, seed=1).tensors
    scores = head(model[0](inputs))
    assert run.values("val/probe/loss")[12] == near(cross_entropy(scores, labels).item())
    assert run.values("val/probe/accuracy")[12] == near((scores.argmax(1) == labels).float().mean().item())


@pytest.mark.parametrize("train_set", [part("Augmented"), own("Positioned")])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_model_is_the_same_with_and_without_it(train_set, precision):
    config = small_job(precision=precision)
    config["data"]["train"] = train_set
    probe = ours("Probe", layer=2, head=own("lazy_head"), retrain_on=part("points"), retrain_epochs=1)
    assert_equal(train(config | {"callbacks": {"probe": probe}}).weights(), train(config).weights())


def test_it_starts_over_on_its_own_set_and_the_test_set_scores_that():
    torch.manual_seed(0)
    head, other = nn.Linear(8, 3), points(12, seed=2)
    probe = ours("Probe", layer="2", head=copy.deepcopy(head), retrain_on=other, retrain_epochs=4)
    config, model = plain_job(data={"test": points(10, seed=1)}, callbacks={"probe": probe})
    run, encoder, optimizer = train(config), plain_loop(model)[:3], torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(4):
        for inputs, labels in batches(other):
            probe_step(head, optimizer, encoder(inputs), labels)

    torch.testing.assert_close(saved_head(run), head.state_dict())
    for split, (inputs, labels) in {"retrained": other.tensors, "test": points(10, seed=1).tensors}.items():
        assert run.values(f"{split}/probe/loss")[18] == near(
            cross_entropy(head(encoder(inputs)), labels).item()
        )


def test_a_skipped_step_leaves_the_head_alone():
    probe = ours("Probe", layer="2", head=own("lazy_head"))
    config = small_job(step=own("poisoned", step=3), metrics=[], callbacks={"probe": probe})
    run = train(config, "checkpoint={every_steps: 1, keep: null}", "train.steps=3")
    assert_equal(*(run.checkpoint(step)["state"]["callbacks/probe"]["head"] for step in (2, 3)))


def test_it_resumes_exactly():
    probe = ours(
        "Probe", layer="2", head=own("lazy_head"), retrain_on={"_ref_": "data.train"}, retrain_epochs=2
    )
    inputs = ours(
        "Probe", layer="0", outputs=4, target=0, loss=ours("WeightedLoss", terms={"fit": ours("MSELoss")})
    )
    config = small_job(callbacks={"probe": probe, "inputs": inputs}, monitor="val/probe/accuracy")
    assert_rewinds_exactly(config, assert_resumes_exactly(config))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"layer": "encoder", "outputs": 3}, "has no layer `encoder`. There is 0, 1, 2"),
        ({"layer": "0"}, "either `outputs`"),
        ({"layer": "0", "outputs": 3, "target": 2}, "`target` is 2, but a batch has 0, 1"),
        ({"layer": "0", "head": ours("Linear", in_features=5, out_features=3)}, "do not fit"),
        ({"layer": "0", "outputs": 3, "retrain_on": "train"}, "retrain_on must be a data set"),
    ],
)
def test_a_senseless_probe_is_refused(arguments, reason):
    assert reason in refusal(small_job(callbacks={"probe": ours("Probe", **arguments)}))
