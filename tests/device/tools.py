"""Runs a job on the device and on the CPU, and compares the two."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.support.training import assert_identical, part, small_job, train


def here(name, **arguments):
    return {"_target_": f"{Path(__file__).with_name('parts.py')}:{name}", **arguments}


def steady_job(**keys):
    """Nothing in it draws on the device, whose random numbers are not the CPU's."""
    return (
        small_job(
            model=part("net", batch_norm=True), optimizer={"_target_": "SGD", "lr": 0.1, "momentum": 0.5}
        )
        | keys
    )


@dataclass
class Device:
    name: str

    def train(self, config, *overrides, **options):
        return train(config, f"device={self.name}", "deterministic=true", *overrides, **options)

    def as_on_the_cpu(self, config, *overrides, draws=False, **options):
        """Returns the run on the device. `draws` is for a job with dropout or noise."""
        here = self.train(config, *overrides, run_dir="device", **options)
        assert here.status.device.startswith(self.name)
        self.assert_alike(
            here, train(config, *overrides, "device=cpu", run_dir="cpu", **options), draws=draws
        )
        return here

    def assert_alike(self, one, other, *, draws=False):
        """The stand-in gives the CPU's bits. A real device rounds in its own way, and draws other numbers."""
        if self.name == "standin":
            assert_identical(one, other)
            return
        assert [(row.step, row.name) for row in one.history()] == [
            (row.step, row.name) for row in other.history()
        ]
        if not draws:
            assert one.values("train/loss") == pytest.approx(
                other.values("train/loss"), rel=0.01, abs=1e-4, nan_ok=True
            )
            torch.testing.assert_close(one.weights(), other.weights(), rtol=0.01, atol=0.002)

    def resumes_exactly(self, whole, config, *overrides, stops=(4, 6, 9)):
        for step in stops:
            self.train(config, *overrides, run_dir="broken", at={step: "quit"}, code=75)
        assert_identical(whole, self.train(config, *overrides, run_dir="broken"))
