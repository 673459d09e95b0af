"""Frozen parameters that checkpoints leave out, and a model from the meta device, on the device."""

import torch
from torch import nn

from tests.device.tools import steady_job
from tests.engine.checkpoints.test_trainable_only import BASE, left_out, own
from tests.launch.distributed.test_sharding import own as sharded_part
from tui_trainer import load


def test_the_frozen_are_checked_and_brought_back_on_the_device(device, tmp_path):
    torch.save(base := nn.Linear(4, 8).state_dict(), tmp_path / "base.pt")
    config = steady_job(
        model=own("on_a_base", path=str(tmp_path / "base.pt")),
        checkpoint={"trainable_only": True, "keep": None},
        callbacks={"ema": "EMA", "release": own("At", step=8, what="release")},
    )
    run = device.as_on_the_cpu(config, at={10: "rewind 6"})
    assert run.answers() == [("rewind 6", True, "back at step 6")]
    assert left_out(run.checkpoint(6)["model"]) == BASE
    torch.testing.assert_close(load(run.path, weights=6)[0].state_dict(), base, rtol=0, atol=0)
    device.resumes_exactly(run, config)


def test_a_model_from_the_meta_device_starts_as_on_the_cpu(device):
    device.as_on_the_cpu(steady_job(model=sharded_part("on_meta")))
