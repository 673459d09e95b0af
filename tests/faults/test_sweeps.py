"""Sweeps that are killed, pre-empted and shared."""

import os
import random
import signal
from pathlib import Path

import psutil
import pytest

from tests.launch.groups.sweep.tools import (
    SWEEP,
    launches,
    rows,
    states,
    trial,
    trials,
    wait_until_training,
    write_job,
)
from tests.support.process import Commands, wait_for
from tests.support.training import Trained, assert_identical, train
from tui_trainer.launch.resolve.choosing import DEMO
from tui_trainer.run.events import Segment

pytestmark = pytest.mark.slow

DIGITS = ("sweep", DEMO, "model.channels=[4]", "model.hidden=16", "train.epochs=2", "train.warmup_steps=0")
GRID = (
    *DIGITS,
    "checkpoint.every_steps=10",
    "optimizer.lr=1e-3,3e-3,1e-2",
    "model.dropout=0,0.3",
    "seed=1,2",
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    commands = Commands(folder := tmp_path_factory.mktemp("unbroken"))
    try:
        commands.run(*GRID, "--run-dir", "sweep")
    finally:
        commands.end_all()
    return folder / "sweep"


def assert_as_unbroken(unbroken):
    assert states() == ["finished"] * 12
    for name in ("trials.csv", "ranking.csv"):
        assert rows(f"sweep/{name}") == rows(unbroken / name)
    assert Path("sweep/best").readlink() == (unbroken / "best").readlink()
    for number in range(1, 13):
        assert_identical(trial(number), trial(number, unbroken))


def test_a_grid_that_is_killed_at_random_moments_ends_as_an_unbroken_one(cli, unbroken):
    """A moment is a count of the changes to the folder, so that it does not depend on the machine's speed."""
    chance, kills = random.Random(0), 0
    while True:
        process = cli.start(*GRID, "--run-dir", "sweep")
        seen, wanted = set(), chance.randint(4, 16) * (1 + kills)

        def is_due(process=process, seen=seen, wanted=wanted):
            seen.add(frozenset(Path("sweep").glob("trial-*/checkpoints/*.pt")))
            return process.poll() is not None or len(seen) >= wanted

        wait_for(is_due)
        if process.poll() is not None:
            break
        children = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if kills % 2 else os.kill)(process.pid, signal.SIGKILL)
        process.communicate()
        wait_for(
            lambda children=children: not any(map(is_alive, children)), "the trials to end with the sweep"
        )
        kills += 1
    assert process.returncode == 0, process.communicate()
    assert kills >= 2 and max(launches()) > 1
    assert_as_unbroken(unbroken)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_commands_share_a_grid(cli, unbroken):
    processes = [cli.start(*GRID, "--run-dir", "sweep") for _ in range(2)]
    shares = [process.communicate()[0].count("/12 finished") for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sum(shares) == 12 and min(shares) > 0
    assert launches() == [1] * 12
    assert_as_unbroken(unbroken)


def test_a_pre_empted_leader_is_replaced_and_a_quit_reaches_all(cli):
    write_job(data={"train": {"_target_": "Digits"}, "batch_size": 1}, train={"steps": 300})
    job = ("step.gate=open", "model={_target_: MLP, inputs: 64, outputs: 10, hidden: 4}")
    words = (*SWEEP, *job, "seed=1,2,3")
    leader = cli.start(*words)
    wait_until_training(1)
    heir, helper = cli.start(*words), cli.start(*words)
    wait_until_training(1, 2, 3)
    os.killpg(leader.pid, signal.SIGTERM)
    assert leader.wait() == 128 + signal.SIGTERM
    assert states() == ["interrupted", "running", "running"]
    left_at = trials()[0].step

    wait_for(lambda: (status := Trained("sweep").status).live and status.pid != leader.pid, "another to lead")
    cli.run("ctl", "sweep", "quit")
    assert (heir.wait(), helper.wait(), states()) == (75, 75, ["interrupted"] * 3)
    Path("open").touch()
    cli.run(*words)
    assert [segment.step for segment in trial(1).events(Segment)] == [0, left_at]
    assert_identical(trial(1), train("job.yaml", *job, "seed=1"))
