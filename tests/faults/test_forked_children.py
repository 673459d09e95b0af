"""The user's code starts and ends processes of its own."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.faults.job import TRAPPED
from tests.support.process import wait_for
from tests.support.training import small_job, write_config

slow = pytest.mark.slow


@pytest.fixture
def config():
    config = small_job(train={"steps": 2})
    config["data"]["collate"] = f"{TRAPPED}:forking_collate"
    return write_config(config)


@pytest.mark.parametrize(
    "words", [[], pytest.param(["devices=2"], marks=slow), pytest.param(["--detach"], marks=slow)]
)
def test_a_forked_child_can_be_ended_at_once(cli, config, words):
    cli.run(config, "--run-dir", "run", *words)
    assert wait_for(Path("run/model.pt").exists)


@slow
def test_under_check(cli, config):
    cli.run("check", config)


@slow
def test_under_the_dashboard(terminal, config):
    terminal.run(config)
    assert "finished" in terminal.wait_for("(?i)finished|failed")[0].lower()


@slow
def test_under_fit(cli, config):
    cli.run("-c", "import tui_trainer; tui_trainer.fit('job.yaml')", program=(sys.executable,))


def test_a_child_outlives_the_signals_that_its_run_does(job):
    process = job.start()
    job.do(
        "train",
        "import multiprocessing as m; m.get_context('fork').Process(target=time.sleep, args=(600,)).start()",
    )
    (child,) = wait_for(psutil.Process(process.pid).children)
    for number in (signal.SIGHUP, signal.SIGUSR1):
        os.killpg(process.pid, number)
    job.assert_goes_on()
    assert child.status() != "zombie"
