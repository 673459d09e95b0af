"""A sweep's trials are forked, and a device works only in a child whose parent has left it alone."""

import os
from pathlib import Path

from tests.device.tools import steady_job
from tests.support.training import Trained, assert_identical, write_config

ROOT = Path(__file__).parents[2]


def test_each_trial_has_the_device_and_equals_its_config_alone(device, cli):
    config = steady_job(device=device.name, deterministic=True)
    if device.name == "standin":  # it belongs to the process that imports it, as CUDA does
        config["vars"] = {"backend": {"_value_": "tests.device.standin.DEVICE"}}
    write_config(config)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    cli.run(
        "sweep",
        "job.yaml",
        "optimizer.lr=0.1,0.2,0.3",
        "--parallel",
        2,
        "--run-dir",
        "sweep",
        env=environment,
    )
    for number in (1, 2, 3):
        trial = Trained(f"sweep/trial-00{number}")
        assert trial.status.device.startswith(device.name)
        assert_identical(trial, device.train(trial.folder.config, run_dir=f"alone-{number}"))
