"""Turns and `memory.split` on two ranks."""

import pytest

from tests.engine.scarce import scarce
from tests.engine.turns.gans import gan_job, own, wgan_job
from tests.launch.distributed.support import assert_alike, part, plain_job
from tests.support.training import assert_identical, small_job, train
from tui_trainer.run.events import Diagnosed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("job", [gan_job, wgan_job])
def test_turns_match_one_rank_with_the_whole_batch(two, job):
    keys = {"drawn": False, "train": {"epochs": 4, "accumulate": 2, "clip_norm": 0.5}, "precision": "fp64"}
    assert_alike(two.train(job(5, **keys)), train(job(10, **keys)))


@pytest.mark.parametrize("synchronised", [False, True])
def test_a_steered_gan_with_batchnorm_and_a_bad_turn_resumes_exactly(two, synchronised):
    config = gan_job(2, distributed={"sync_batchnorm": synchronised})
    config["turns"]["g"]["step"] = own("g_step", nan_in=[5])
    whole = two.train(config, run_dir="whole", at={2: "lr g 3x"})
    two.train(config, at={2: "lr g 3x", 7: "quit"}, code=75)
    assert_identical(whole, two.train(config))
    assert whole.events(Diagnosed)[0].text.startswith("step 5, turn g, rank 0")


@pytest.mark.parametrize("split", [3, "auto"])
@pytest.mark.parametrize("keys", [{}, {"model": part("Lookup"), "optimizer": {"_target_": "SGD", "lr": 0.1}}])
def test_pieces_match_one_rank_though_a_rank_has_too_few_samples(two, split, keys):
    data = part("numbered", count=35)
    assert_alike(
        two.train(plain_job(8, data, memory={"split": split}, **keys)), train(plain_job(16, data, **keys))
    )


def scarce_job(split, **scarcity):
    config = small_job(step=scarce(**scarcity), memory={"split": split})
    return config | {"data": config["data"] | {"train": part("numbered", count=48), "batch_size": 8}}


@pytest.mark.parametrize(("where", "rank"), [("forward", 1), ("backward", 1), ("backward", 0)])
def test_when_one_rank_runs_out_all_split_from_that_step_on(two, where, rank):
    run = two.train(scarce_job("auto", fits=4, since=6, where=where, rank=rank), run_dir="auto")
    assert two.train(scarce_job(1, fits=8), at={4: "quit"}, code=75).status.step == 5
    assert_identical(run, two.train(scarce_job(2, fits=8)))


def test_one_ranks_evaluation_runs_out(two):
    run = two.train(scarce_job("auto", fits=2, since=6, where="evaluation", rank=1))
    assert "evaluation batches are cut into 4 pieces" in run.log
    assert_alike(run, two.train(scarce_job(1, fits=8)))


@pytest.mark.parametrize("split", [1, "auto"])
def test_the_run_saves_when_splitting_cannot_help_one_rank(two, split):
    run = two.train(scarce_job(split, fits=0, since=5, where="backward", rank=1), code=1)
    assert "out of memory" in run.status.reason and "What would help" in run.status.reason
    assert run.checkpoint()["step"] == 4


def test_auto_is_refused_with_synchronised_batchnorm(two):
    run = two.train(scarce_job("auto"), "distributed.sync_batchnorm=true", code=2)
    assert "cannot be `auto` with sync_batchnorm" in run.ending.reason
