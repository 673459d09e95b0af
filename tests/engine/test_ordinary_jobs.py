"""Any job made of ordinary parts does what the plain loop over them does, also if it is killed."""

import multiprocessing
import signal

import pytest
import torch

from tests.engine import ordinary_parts
from tests.engine.ordinary import assert_equals_plain_loop, config_of, draw_jobs
from tests.support.process import PATIENCE_SECONDS
from tests.support.training import assert_identical, train

QUICK = list(draw_jobs(14, seed=0))
SLOW = [pytest.param(job, marks=pytest.mark.slow) for job in draw_jobs(63, seed=1)]


def train_until_killed(config):
    """In a fork, which need not load torch again."""
    process = multiprocessing.get_context("fork").Process(target=lambda: train(config, run_dir="killed"))
    process.start()
    process.join(PATIENCE_SECONDS)
    exit_code = process.exitcode
    process.kill()
    assert exit_code == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("job", QUICK + SLOW, ids=str)
def test_it_equals_a_plain_loop_and_itself_after_a_kill(job):
    config = config_of(job)
    unbroken = train(config, run_dir="unbroken")
    assert_equals_plain_loop(unbroken, job)

    kill = {"_target_": f"{ordinary_parts.__file__}:Kill", "saved_step": job.stop_step}
    config |= {
        "callbacks": config["callbacks"] | {"kill": kill},
        "checkpoint": {"every_steps": job.stop_step},
    }
    train_until_killed(config)
    resumed = train(config, run_dir="killed")
    assert f"continuing from step {job.stop_step} " in resumed.log
    assert_identical(resumed, unbroken)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("job", list(draw_jobs(21, seed=3)), ids=str)
def test_an_evaluation_by_hand_and_a_rewind_change_nothing(job):
    unbroken = train(config_of(job), run_dir="unbroken")
    commands = {job.stop_step: ["eval", "save"], unbroken.status.step: f"rewind {job.stop_step}"}
    steered = train(config_of(job), run_dir="steered", at=commands)
    assert [ok for _, ok, _ in steered.answers()] == [True] * 3
    torch.testing.assert_close(steered.weights(), unbroken.weights(), rtol=0, atol=0)
    assert steered.values("train/loss") == unbroken.values("train/loss")
