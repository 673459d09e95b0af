from pathlib import Path

import pytest
import torch

from tests.support.training import assert_identical, part, small_job, train

STREAMS = Path(__file__).with_name("streams.py")


def stream(name, **arguments):
    return {"_target_": f"{STREAMS}:{name}", **arguments}


def job(dataset, workers=0, val=None, **keys):
    val = val or part("points", count=10, seed=1)
    data = {"train": dataset, "val": val, "batch_size": 4, "workers": workers}
    return small_job(**{"data": data, "train": {"epochs": 2}} | keys)


def in_pieces(config, stops):
    for step in stops:
        train(config, run_dir="pieces", at={step: "quit"}, code=75)
    return train(config, run_dir="pieces")


EXACT = {
    "no state": job(stream("Plain")),
    "no state, with workers": job(stream("Plain"), workers=2),
    "keeps its place": job(stream("KeepsItsPlace")),
    "keeps its place, in whole batches": job(stream("KeepsItsPlace", count=24)),
    "keeps its place, in a worker": job(stream("KeepsItsPlace"), workers=1),
    "keeps its place, in a loader": job(stream("loader_around", dataset=stream("KeepsItsPlace"))),
    "starts where told": job(stream("StartsWhereTold")),
    "endless": job(stream("Endless"), train={"steps": 12, "steps_per_epoch": 6}),
    "cycled": job(stream("KeepsItsPlace"), train={"steps": 12, "steps_per_epoch": 4, "accumulate": 2}),
    "no torch base": job(stream("NoTorchBase")),
    "loader": job(stream("loader")),
    "loader with workers": job(stream("loader", workers=2)),
    "loader with a generator": job(stream("loader", generator=stream("seeded"))),
    "step changes its batch": job(stream("Plain"), step=stream("changes_its_batch"), metrics=[]),
}


@pytest.mark.parametrize("config", EXACT.values(), ids=EXACT)
def test_a_resume_is_exact_within_a_pass_and_at_its_end(config):
    whole, pieces = train(config, run_dir="whole"), in_pieces(config, [3, 6, 7])
    assert whole.status.step == 12
    assert_identical(whole, pieces)
    assert "not exact" not in pieces.log and "WARNING" not in whole.log


@pytest.mark.parametrize("name", ["no state", "keeps its place", "loader with a generator"])
def test_a_rewind_is_exact(name):
    config = EXACT[name] | {"checkpoint": {"every_steps": 1, "keep": None}}
    assert_identical(train(config, run_dir="whole"), train(config, run_dir="back", at={9: "rewind 2"}))


def test_a_stream_trains_like_the_same_samples_in_a_list():
    listed = train(job(part("points")), "data.shuffle=false", run_dir="listed")
    assert_identical(listed, train(job(stream("KeepsItsPlace")), run_dir="streamed"))


def test_other_samples_after_skipping_ahead_are_told():
    assert "so this resume is not exact" in in_pieces(job(stream("OwnGenerator")), [8]).log


def test_a_resume_that_cannot_be_checked_is_told():
    assert "pass 2 begins afresh" in in_pieces(job(stream("OwnGenerator")), [6]).log


def test_another_number_of_workers_is_told():
    train(job(stream("Plain")), run_dir="run", at={3: "quit"}, code=75)
    assert "so this resume is not exact" in train(job(stream("Plain"), workers=2), run_dir="run").log


def test_workers_that_each_give_the_whole_stream_are_told_once():
    run = train(job(stream("Plain", split=False), workers=2))
    assert run.log.count("each sample probably comes 2 times") == 1


def test_each_evaluation_of_a_stream_that_keeps_its_place_starts_at_the_top():
    evaluation = {"max_batches": 2, "quick_every_steps": 4}
    listed = train(job(part("points"), val=part("points"), evaluation=evaluation), run_dir="listed")
    streamed = train(
        job(part("points"), val=stream("KeepsItsPlace"), evaluation=evaluation), run_dir="stream"
    )
    assert_identical(listed, streamed)


def test_evaluation_leaves_a_generator_that_it_shares_with_training_alone():
    shared = stream("loader", generator={"_ref_": "vars.generator"})
    sharing = train(job(shared, val=shared, vars={"generator": stream("seeded")}), run_dir="sharing")
    alone = train(EXACT["loader with a generator"], run_dir="alone")
    torch.testing.assert_close(sharing.weights(), alone.weights(), rtol=0, atol=0)


def test_a_generator_that_has_run_out_is_named():
    assert "gives no batch in epoch 2" in train(job(stream("one_pass")), code=2).ending.reason
