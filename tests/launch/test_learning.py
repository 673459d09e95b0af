"""The jobs whose results the docs state."""

from pathlib import Path

import pytest

from tests.support.training import train
from tui_trainer.launch.resolve.choosing import DEMO

FASHION = Path(__file__).parents[2] / "configs/fashion_mnist.yaml"
needs_fashion = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist"
)


@pytest.mark.slow
def test_the_demo_reaches_97_percent():
    assert train(DEMO).status.metrics["test/accuracy"] >= 0.97


@pytest.mark.slow
@needs_fashion
def test_one_epoch_of_the_fashion_job_learns():
    assert train(FASHION, "train.epochs=1").status.metrics["test/accuracy"] >= 0.88
