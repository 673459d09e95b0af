import pytest
import torch

from tests.engine.compute.test_recompute import BLOCKS, stacked
from tests.support.training import assert_identical


@pytest.mark.parametrize("kind", ["Block", "Hooked"])
def test_recomputing_changes_no_bit(device, kind, monkeypatch):
    if device.name == "standin":  # it has no autocast, and torch's checkpointing enters one that is off
        monkeypatch.setattr(torch.standin, "get_amp_supported_dtype", list, raising=False)
    run = device.as_on_the_cpu(stacked(kind), BLOCKS, draws=True)
    assert_identical(run, device.train(stacked(kind), run_dir="without"))
