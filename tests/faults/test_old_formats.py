"""Run folders that earlier versions wrote, as `scripts/make_fixture.py` made them."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.training import Trained, train
from tui_trainer.cli.main import run_command
from tui_trainer.run.folder import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def old(request):
    return Trained(shutil.copytree(FIXTURES / f"format-{request.param}", "moved here", symlinks=True))


def test_it_can_be_read_and_attached_to(old, terminal, capsys):
    assert run_command(["status", "moved here", "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert [status[key] for key in ("state", "step", "epoch", "lr")] == ["interrupted", 6, 1, 0.0025]
    terminal.run("attach", "moved here")
    terminal.wait_for(r"\A interrupted ")
    terminal.wait_for(rf"★ 1 .* {old.values('val/loss')[4]:#.4g} ")


def test_it_continues_as_a_plain_loop_would_have(old):
    (source,) = old.folder.source.rglob("parts.py")
    parts = runpy.run_path(str(source))
    model, (inputs, labels) = parts["net"](), parts["points"](16).tensors
    optimizer, losses = torch.optim.AdamW(model.parameters()), {}
    for index, batch in enumerate(torch.arange(16).split(4) * 3):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (index // 4) * (0.5 if index >= 3 else 1)
        loss = torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
        losses[index + 1] = loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    train(None, resume="moved here")
    assert "continuing from step 6" in old.log
    # Not bit for bit, as another processor took the first steps.
    torch.testing.assert_close(old.weights(), model.state_dict())
    assert old.values("train/loss") == pytest.approx(losses, rel=1e-5)
