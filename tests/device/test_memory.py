import re

import pytest

from tests.cli.test_check_memory import RESULT, WEIGHTS, deep_job
from tests.engine.compute.test_recompute import BLOCKS, stacked
from tests.support.training import assert_identical, write_config
from tui_trainer.run.text import size


@pytest.mark.parametrize("kind", ["Block", "Hooked"])
def test_recomputing_changes_no_bit(device, kind):
    run = device.as_on_the_cpu(stacked(kind), BLOCKS, draws=True)
    assert_identical(run, device.train(stacked(kind), run_dir="without"))


def test_check_tells_the_devices_memory_from_the_hosts(device, command):
    report = command("check", write_config(deep_job()), f"device={device.name}", "--steps", 2).stdout
    assert re.search(rf"weights +{size(WEIGHTS)}\n", report)
    assert "on the device: " in report and "on the host: " in report
    if device.name == "standin":  # it has no allocator to ask
        assert "whether it fits is not known" in report
    else:
        activations = float(re.search(r"activations +([\d.]+) MB", report)[1]) * 1e6
        assert "it fits" in report and 30 * RESULT < activations < 60 * RESULT
