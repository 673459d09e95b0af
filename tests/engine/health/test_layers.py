"""What the engine measures for the Model view, against independent calculations."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.parts import net, points
from tests.support.training import part, small_job, train
from tui_trainer.engine.health.layers import LayerWatch
from tui_trainer.engine.optim.gradients import LossScale
from tui_trainer.engine.task import summarise
from tui_trainer.run.events import LayerStats


def watched(model, inputs, *, step=1, overflow=False):
    """The readings of one step of SGD, by layer."""
    emitted = []
    progress, scale = SimpleNamespace(step=step, seconds=0.0), LossScale(True)
    reporter = SimpleNamespace(emit=lambda event, step: emitted.extend(event.layers))
    with LayerWatch(
        model, progress, [SimpleNamespace(scale=scale, every=1)], reporter, on=True, compiled=False
    ).watching():
        (model(inputs) - 1).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        scale.value /= 1 + overflow
    return {reading.name: reading for reading in emitted}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_a_runs_readings_equal_those_of_a_plain_step():
    config = small_job(
        data={"train": part("points"), "batch_size": 22},
        model=part("net"),
        optimizer={"_target_": "SGD", "lr": 0.1},
        train={"epochs": 1},
    )
    run, model = train(config), net()
    model.load_state_dict(run.checkpoint(0)["model"])
    inputs, labels = points().tensors
    nn.functional.cross_entropy(model(inputs), labels).backward()
    (stats,) = run.events(LayerStats)
    for index in (0, 4):
        reading, output = stats.layers[index], model[: index + 1](inputs).detach()
        before, gradient = flat(model[index].parameters()), flat(p.grad for p in model[index].parameters())
        after = before - 0.1 * gradient
        expected = {
            "weight_norm": after.norm(),
            "grad_norm": gradient.norm(),
            "update_ratio": 0.1 * gradient.norm() / max(before.norm(), after.norm()),
            "activation_mean": output.mean(),
            "activation_std": output.std(),
        }
        for name, value in expected.items():
            assert getattr(reading, name) == pytest.approx(value.item(), 1e-4), name
    assert [reading.flag for reading in stats.layers] == [None] * 5


def test_a_large_layer_is_estimated_from_a_sample_that_reaches_every_column():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(600, 330), nn.ReLU()), torch.randn(150, 600)
    model[0].bias.data[::3] = -5
    before, zeros = flat(model.parameters()), (model(inputs) == 0).float().mean()
    readings = watched(model, inputs)
    moved = (flat(model.parameters()) - before).norm()
    assert readings["0"].update_ratio == pytest.approx(moved / before.norm(), 0.05)
    assert readings["1"].zero_share == pytest.approx(zeros, 0.02)


@pytest.mark.parametrize(
    ("bias", "flags"), [(0, [None, None]), (-100, ["dead", "dead"]), (1e6, ["exploding", "exploding"])]
)
def test_dead_and_exploding_layers_are_flagged(bias, flags):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    nn.init.constant_(model[0].bias, bias)
    assert [reading.flag for reading in watched(model, torch.randn(16, 4)).values()] == flags


def test_a_head_that_starts_at_zero_and_an_fp16_overflow_raise_no_alarm():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    assert [reading.flag for reading in watched(model, torch.ones(2, 4), step=0).values()] == [None, None]
    assert watched(model, torch.full((2, 4), torch.inf), overflow=True) == {}


def test_layers_are_read_again_after_a_rewind():
    run = train(small_job(), at={2: "rewind 0"})
    assert (2, 1) in [(stats.segment, stats.step) for stats in run.events(LayerStats)]


def test_the_summary_counts_frozen_and_tied_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2).requires_grad_(False))
    model[1].weight = model[0].weight
    counts = [(module.name, module.trainable, module.frozen) for module in summarise(model).modules]
    assert counts == [("", 24, 10), ("0", 20, 0), ("1", 20, 0), ("2", 0, 10)]
