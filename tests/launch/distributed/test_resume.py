import pytest

from tests.launch.distributed.support import assert_alike, notes, part, plain_job
from tests.support.training import assert_identical, small_job, train


@pytest.mark.parametrize("overrides", [(), ("train.accumulate=2", "data.workers=1")])
def test_resume_is_bit_identical(two, overrides):
    whole = two.train(small_job(), *overrides, run_dir="whole")
    for step in (1, 3):  # a command takes effect after the next step
        two.train(small_job(), *overrides, run_dir="broken", at={step: "quit"}, code=75)
    assert_identical(two.train(small_job(), *overrides, run_dir="broken"), whole)


@pytest.mark.slow
def test_resume_is_bit_identical_where_the_order_of_a_sum_matters(three):
    config = small_job(model=part("wide"))
    whole = three.train(config, run_dir="whole")
    three.train(config, run_dir="broken", at={2: "quit"}, code=75)
    assert_identical(three.train(config, run_dir="broken"), whole)


@pytest.mark.parametrize("data", ["numbered", "NumberedStream"])
def test_another_number_of_ranks_neither_repeats_nor_drops_samples(two, tmp_path, data):
    def job(batch_size):
        step = part("noting_samples", directory=str(tmp_path))
        return plain_job(batch_size, part(data, count=46), step=step) | {"train": {"epochs": 2}}

    assert two.train(job(4), run_dir="run", at={1: "quit"}, code=75).status.step == 2
    train(job(8), run_dir="run", at={4: "quit"}, code=75)
    run = two.train(job(4), run_dir="run")
    seen = notes(tmp_path, 0) + notes(tmp_path, 1)
    for steps in (range(1, 7), range(7, 13)):
        assert sorted(sample for step, batch in seen if step in steps for sample in batch) == list(range(46))
    assert "not exact" not in run.log
    assert_alike(run, train(job(8), run_dir="alone"))


def test_another_global_batch_is_refused_with_the_batch_size_that_fits(two):
    two.train(plain_job(4), run_dir="run", at={1: "quit"}, code=75)
    refused = train(plain_job(4), run_dir="run", code=2)
    assert "data.batch_size=8 fits" in refused.ending.reason
    assert refused.status.state == "interrupted"


def test_a_loader_of_the_users_keeps_its_number_of_ranks(two):
    two.train(plain_job(4, part("loader")), run_dir="run", at={1: "quit"}, code=75)
    refused = train(plain_job(8, part("loader")), run_dir="run", code=2)
    assert "the number of ranks must stay" in refused.ending.reason
