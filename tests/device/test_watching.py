"""A watched script's numbers stay on the device, until many are read at once."""

import pytest
import torch

import tui_trainer
from tests.watching.tools import by_step, curves
from tui_trainer.watching import values


def train(device, steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).to(device.name)
    inputs, losses = torch.randn(8, 4).to(device.name), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        optimizer.step()
        losses.append(loss.detach().clone())
        tui_trainer.log({"twice": 2 * loss})
        loss.detach().zero_()
    return losses


def test_the_numbers_are_the_scripts(device):
    with tui_trainer.watch(run_dir="run"):
        losses = train(device, 40)
    assert curves()["train/loss"] == by_step(loss.item() for loss in losses)
    assert curves()["twice"] == by_step(2 * loss.item() for loss in losses)
    assert curves()["grad_norm"][1] > 0


@pytest.mark.parametrize(("seconds", "reads"), [(0, 11), (1e9, 2)])
def test_there_is_no_read_for_each_step_however_slow_or_fast(device, standin, monkeypatch, seconds, reads):
    monkeypatch.setattr(values, "_READ_SECONDS", seconds)
    monkeypatch.setattr(values, "_LONGEST_SECONDS", 1e9)
    standin.LOG.clear()
    with tui_trainer.watch(run_dir="run"):
        train(device, 100)
    assert 0 < standin.LOG.count("read") <= reads
