"""`train.schedule_after_warmup`. The small job has three epochs of six steps, at a rate of 0.01."""

import math

import pytest

from tests.callbacks.tools import assert_resumes_exactly, ours, refusal
from tests.engine.jobs import replay
from tests.support.parts import points
from tests.support.training import assert_identical, scripted, small_job, train


def job(scheduler, warmup, **keys):
    return small_job(
        scheduler=scheduler, train={"warmup_steps": warmup, "schedule_after_warmup": True} | keys
    )


def rates(run):
    return [rate / 0.01 for rate in run.values("lr").values()]


def cosine(warmup, steps):
    falling = [(1 + math.cos(math.pi * done / (steps - warmup))) / 2 for done in range(steps - warmup)]
    return [step / warmup for step in range(1, warmup + 1)] + falling


def test_a_cosine_takes_the_steps_that_are_left():
    run = assert_resumes_exactly(job("CosineAnnealingLR", 5, steps=18), stops=(3, 5, 9))
    assert rates(run) == pytest.approx(cosine(5, 18))
    assert "schedule has ended" not in run.log


@pytest.mark.parametrize(("warmup", "by_epoch"), [(4, [1, 0.75, 0.25]), (6, [1, 1, 0.5]), (8, [1, 1, 0.5])])
def test_the_epoch_in_which_the_warmup_ends_is_the_schedulers_first(warmup, by_epoch):
    expected = [by_epoch[step // 6] * min(1, (step + 1) / warmup) for step in range(18)]
    assert rates(train(job("CosineAnnealingLR", warmup, epochs=3))) == pytest.approx(expected)


def test_a_changed_warmup_moves_the_schedule():
    run = train(job("CosineAnnealingLR", 5, steps=18), at={7: "set train.warmup_steps=2"})
    assert rates(run) == pytest.approx(cosine(5, 18)[:7] + cosine(2, 18)[7:])
    assert_identical(replay(run), run)


def test_a_run_may_end_within_its_warmup():
    assert rates(train(job("CosineAnnealingLR", 10, steps=3))) == pytest.approx([0.1, 0.2, 0.3])


def test_a_plateau_in_the_warmup_does_not_count():
    config = scripted([0.5] * 6, scheduler=ours("ReduceLROnPlateau", patience=0, factor=0.5))
    run = train(config, "train.warmup_steps=2", "train.schedule_after_warmup=true")
    assert rates(run) == pytest.approx([0.5, 1, 1, 1, 0.5, 0.25])


def test_epochs_of_unknown_length_are_refused():
    class Stream:
        def __iter__(self):
            return iter(points())

    config = job(ours("StepLR", step_size=1), 2, epochs=2) | {"data": {"train": Stream()}}
    assert "train.schedule_after_warmup: the scheduler counts epochs" in refusal(config)
