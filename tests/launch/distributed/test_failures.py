"""What goes wrong on one rank ends them all, with its cause."""

import os

import pytest

from tests.launch.distributed.support import followers_of, part, plain_job
from tests.support import parts as common
from tests.support.training import assert_identical, small_job, train, write_config


def test_a_followers_error_reaches_the_log_and_the_same_command_continues(two, tmp_path):
    config = small_job(
        callbacks={"mishap": part("Mishap", what="raise", step=5, once=str(tmp_path / "once"))}
    )
    failed = train(config, "devices=2", run_dir="run", code=1)
    assert failed.status.reason == "rank 1: KeyError: 'no such label'"
    assert failed.log.count('raise KeyError("no such label")') == 1
    assert "gloo" not in failed.log
    assert not followers_of(os.getpid())
    assert_identical(two.train(config, run_dir="run"), two.train(config, run_dir="whole"))


@pytest.mark.slow
def test_an_error_on_rank_0_ends_the_others_and_is_the_only_one_told():
    run = train(
        small_job(devices=2, callbacks={"mishap": part("Mishap", what="raise", step=2, on=0)}), code=1
    )
    assert run.status.reason == "KeyError: 'no such label'"
    assert "rank 1" not in run.log
    assert not followers_of(os.getpid())


@pytest.mark.slow
def test_a_death_is_noticed_while_rank_0_is_stuck(cli, tmp_path):
    callbacks = {
        "hang": part("Mishap", what="hang", step=2, on=0),
        "die": part("Mishap", what="SIGKILL", step=2, on=2),
    }
    result = cli.run(write_config(small_job(devices=3, callbacks=callbacks)), code=1)
    assert "rank 2: its process was killed by SIGKILL" in result.stderr
    assert "rank 1" not in result.stderr


@pytest.mark.slow
def test_a_rank_that_hangs_runs_into_the_time_out(two):
    config = small_job(callbacks={"hang": part("Mishap", what="hang", step=2)})
    two.train(small_job())  # so that loading torch's optimizers does not count
    run = two.train(config, "distributed.timeout_minutes=0.1", code=1)
    assert run.status.reason == "a rank did not answer within 0.1 minutes (distributed.timeout_minutes)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": part("Branches")}, "branches.2.bias got no gradient in this step; with several ranks"),
        ({"train": part("loader", distributed_sampler=True)}, "leave out the DistributedSampler"),
        (
            {"callbacks": {"rate": part("Mishap", what="send lr 0.5x", step=1)}},
            "a callback sent nothing on rank 0 but lr 0.5x on rank 1",
        ),
    ],
)
def test_what_would_let_the_ranks_drift_apart_is_refused(two, keys, words):
    assert words in two.train(plain_job(**keys), code=2).ending.reason


@pytest.mark.slow
def test_an_evaluation_by_hand_that_one_rank_refuses_ends_them_all(two):
    config = plain_job(step=part("refusing"), metrics=[], evaluation={"every_epochs": 9})
    run = two.train(config, "distributed.timeout_minutes=0.2", at={1: "eval"}, code=2)
    assert run.ending.reason == "rank 1: `figure` must be a number, not str"


def test_live_objects_are_refused_with_the_reason(tmp_path):
    run = train(small_job(devices=2, model=common.net()), code=2)
    assert "live objects cannot be handed" in run.ending.reason
    assert not (tmp_path / "runs").exists()
