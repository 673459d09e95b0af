"""The run folder that `scripts/make_fixture.py partial` made: sharded, and without a frozen weight."""

import runpy
import shutil

import torch

from tests.faults.test_old_formats import FIXTURES
from tests.support.training import Trained, train
from tui_trainer import load
from tui_trainer.engine.checkpoints.file import PARTIAL_FORMAT
from tui_trainer.run.folder import FORMAT


def test_its_number_is_one_that_no_other_format_has():
    assert FORMAT != PARTIAL_FORMAT


def test_it_continues_on_one_rank_as_a_plain_loop_would_have():
    old = Trained(shutil.copytree(FIXTURES / f"format-{PARTIAL_FORMAT}", "moved here", symlinks=True))
    saved = old.checkpoint()
    assert (saved["format"], len(saved["shards"])) == (PARTIAL_FORMAT, 2)
    assert "0.weight" not in saved["model"]
    (source,) = old.folder.source.rglob("parts.py")
    parts = runpy.run_path(str(source))
    model, (inputs, labels) = parts["partly_frozen"](), parts["points"](16).tensors
    optimizer = torch.optim.AdamW(model.parameters())
    for index, batch in enumerate(torch.arange(16).split(4) * 3):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (index // 4)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()

    train(None, "devices=1", "data.batch_size=4", resume="moved here")
    assert f"continuing from step {saved['step']}" in old.log
    torch.testing.assert_close(load(old.path).state_dict(), model.state_dict())
