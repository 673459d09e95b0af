import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.engine.plain import assert_same_weights, batches, plain_job, sgd
from tests.support.parts import points
from tests.support.training import train
from tui_trainer.run.events import EpochEnded


def fit_by_hand(model, optimizer, loader, epochs=3, loss=cross_entropy):
    losses = []
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            value = loss(model(inputs), labels)
            value.backward()
            optimizer.step()
            losses.append(value.item())
    return losses


def test_weights_and_every_logged_number_equal_a_hand_written_loop():
    held_out = points(10, seed=1)
    config, model = plain_job(
        batch_norm=True,
        data={"val": held_out},
        metrics=["accuracy"],
        optimizer={"_target_": "AdamW", "lr": 0.02},
        scheduler={"_target_": "StepLR", "step_size": 1, "gamma": 0.5},
        train={"clip_norm": 0.5},
    )
    run = train(config)

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    steps, epochs = [], []
    for _ in range(3):
        model.train()
        loss_sum = right = 0
        for inputs, labels in batches():
            optimizer.zero_grad()
            scores = model(inputs)
            loss = cross_entropy(scores, labels)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            hits = (scores.argmax(1) == labels).sum().item()
            steps.append((loss.item(), hits / len(labels), norm.item(), scheduler.get_last_lr()[0]))
            loss_sum, right = loss_sum + loss.item() * len(labels), right + hits
        scores, labels = model.eval()(held_out.tensors[0]), held_out.tensors[1]
        epochs.append(
            {
                "lr": scheduler.get_last_lr()[0],
                "train/loss": loss_sum / 22,
                "train/accuracy": right / 22,
                "val/loss": cross_entropy(scores, labels).item(),
                "val/accuracy": (scores.argmax(1) == labels).sum().item() / 10,
            }
        )
        scheduler.step()

    assert_same_weights(run, model)
    names = ("train/loss", "train/accuracy", "grad_norm", "lr")
    assert list(zip(*(run.values(name).values() for name in names), strict=True)) == steps
    for row, expected in zip(run.events(EpochEnded), epochs, strict=True):
        assert row.values == pytest.approx(expected, rel=1e-6)


OPTIMIZERS = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer(name):
    config, model = plain_job(optimizer={"_target_": name, "lr": 0.01}, speed={"fused": False})
    fit_by_hand(model, getattr(torch.optim, name)(model.parameters(), lr=0.01), batches())
    assert_same_weights(train(config), model)


def test_lbfgs_gets_its_closure():
    config, model = plain_job(optimizer={"_target_": "LBFGS", "max_iter": 3}, data={"batch_size": 22})
    optimizer, (inputs, labels) = torch.optim.LBFGS(model.parameters(), max_iter=3), points().tensors

    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    assert_same_weights(train(config), model)


def test_frozen_parameters_stay_out_of_the_optimizer():
    config, model = plain_job(optimizer={"_target_": "AdamW", "weight_decay": 0.5})
    config["model"][0].requires_grad_(False)
    run = train(config)
    assert torch.equal(run.weights()["0.weight"], model[0].weight)
    assert not torch.equal(run.weights()["4.weight"], model[4].weight)


@pytest.mark.parametrize(("batch_size", "accumulate"), [(3, 4), (4, 3), (1, 10), (7, 5)])
def test_uneven_accumulated_batches_equal_one_batch(batch_size, accumulate):
    config, model = plain_job(
        data={"train": points(10), "batch_size": batch_size}, train={"accumulate": accumulate}
    )
    run = train(config)
    losses = fit_by_hand(model, sgd(model), batches(points(10), 10))
    assert_same_weights(run, model, 1e-6)
    assert list(run.values("train/loss").values()) == pytest.approx(losses, rel=1e-6)


def test_a_window_never_spans_two_epochs():
    config, model = plain_job(train={"accumulate": 4})
    run = train(config)
    fit_by_hand(model, sgd(model), batches(size=16))
    assert run.status.step == 6
    assert_same_weights(run, model, 1e-6)


def test_a_summing_loss_is_turned_into_a_mean():
    config, model = plain_job(loss={"_target_": "CrossEntropyLoss", "reduction": "sum"})
    run = train(config)
    losses = fit_by_hand(model, sgd(model), batches())
    assert list(run.values("train/loss").values()) == pytest.approx(losses, rel=1e-6)
    assert_same_weights(run, model, 1e-6)


def test_fp64_converts_the_model_and_the_inputs():
    config, model = plain_job(precision="fp64")
    model.double()
    fit_by_hand(model, sgd(model), [(inputs.double(), labels) for inputs, labels in batches()])
    assert_same_weights(train(config), model)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_equals_autocast_with_a_grad_scaler(precision, dtype):
    config, model = plain_job(precision=precision)
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for _ in range(3):
        for inputs, labels in batches():
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=dtype):
                loss = cross_entropy(model(inputs), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_weights(train(config), model)


def test_clipping_by_value():
    config, model = plain_job(train={"clip_value": 0.05})
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.05))
    fit_by_hand(model, optimizer, batches())
    assert_same_weights(train(config), model)


def test_short_epochs_cycle_through_the_data():
    config, model = plain_job(train={"steps_per_epoch": 4, "epochs": 3})
    run = train(config)
    fit_by_hand(model, sgd(model), batches(), epochs=2)
    assert [(row.epoch, row.step) for row in run.events(EpochEnded)] == [(1, 4), (2, 8), (3, 12)]
    assert_same_weights(run, model)


def test_lazy_layers_are_built_before_the_optimizer():
    config, _ = plain_job(model={"_target_": "LazyLinear", "out_features": 3})
    run = train(config)
    assert not torch.equal(run.checkpoint(6)["model"]["weight"], run.weights()["weight"])
