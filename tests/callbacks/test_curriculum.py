import pytest

from tests.callbacks.tools import assert_resumes_exactly, assert_rewinds_exactly, near, ours, own, refusal
from tests.support.training import small_job, train


def job(data=(), **arguments):
    stages = {"attribute": "level", "initial": 1, "final": 6, "increment": 2, "every_steps": 4} | arguments
    return small_job(
        data={"train": own("Levelled"), "val": own("Levelled", count=6), "batch_size": 4} | dict(data),
        step=own("showing_level"),
        metrics=[],
        callbacks={"stages": ours("Curriculum", **stages)},
    )


@pytest.mark.parametrize(("workers", "attribute"), [(0, "set_level"), (2, "level")])
def test_each_steps_batch_has_the_value_of_its_stage(workers, attribute):
    run = train(job({"workers": workers}, attribute=attribute, also={"_ref_": "data.val"}))
    expected = [1] * 4 + [3] * 4 + [5] * 4 + [6] * 6
    assert list(run.values("train/level").values()) == expected
    assert list(run.values(f"stages/{attribute}").values()) == expected
    assert run.values("val/level") == {6: 3, 12: 6, 18: 6}


def test_other_sets_keep_their_value_and_a_share_follows():
    assert set(train(job()).values("val/level").values()) == {0}
    shared = train(job({"val": 0.1}, also={"_ref_": "data.val"}))
    assert shared.values("val/level") == {5: 3, 10: 5, 15: 6}


def test_it_may_fall_by_fractions():
    run = train(job(initial=0.8, final=0.1, increment=0.1, every_steps=1), "train.steps=9")
    assert list(run.values("train/level").values()) == near([0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1])
    assert run.values("stages/level")[8] == 0.1


def test_the_target_counts_once_the_final_value_has_been_trained_on():
    assert train(job(), "stop.target=100").status.step == 6
    waiting = train(job(), "stop={target: 100, wait_for: stages}", "train.epochs=5")
    assert (waiting.status.step, waiting.ending.reason) == (18, "val/loss reached its target of 100")


def test_it_resumes_exactly():
    config = job(also={"_ref_": "data.val"}) | {"stop": {"target": 100, "wait_for": "stages"}}
    assert_rewinds_exactly(config, assert_resumes_exactly(config, stops=(4, 5, 12, 17)))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"attribute": "lenght"}, "callbacks.stages: the data set Levelled has no attribute `lenght`"),
        ({"increment": 0}, "increment must be above 0"),
        ({"final": 1}, "initial and final are both 1"),
        ({"every_steps": 0}, "every_steps must be at least 1"),
    ],
)
def test_a_senseless_curriculum_is_refused(arguments, reason):
    assert reason in refusal(job(**arguments))
