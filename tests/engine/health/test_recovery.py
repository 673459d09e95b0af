"""Rollbacks and spikes. Each rescued run must equal one that was slowed by hand at the same step."""

from tests.engine.jobs import EVERY_STEP, fragile, replay, scaled
from tests.support.training import assert_identical, train
from tui_trainer.engine.health.guard import Health
from tui_trainer.run.events import Segment, Spike


def rollbacks(run):
    return [segment.step for segment in run.events(Segment) if segment.cause == "rollback"]


def spikes(losses, factor=10.0):
    health = Health()
    return [index for index, loss in enumerate(losses) if health.begins_spike(loss, factor)]


def test_a_rollback_goes_to_the_last_healthy_checkpoint_and_lowers_the_rate():
    config = fragile([9], 0.005, checkpoint={"every_steps": 2, "keep": 1}, nan={"rollbacks": 1})
    run = train(config)
    assert rollbacks(run) == [8] and "rollback 1 of 1, from step 14 to step 8 and a rate of 0.003" in run.log
    assert (run.status.rollbacks, run.status.skipped_steps) == (1, 0)
    assert_identical(run, train(config, "name=twin", at={8: "lr 0.3x"}))
    assert_identical(run, replay(run))


def test_failing_again_goes_further_back_until_none_are_left():
    run = train(fragile([9], 0, checkpoint={"every_steps": 2, "keep": None}, nan={"rollbacks": 3}), code=3)
    assert rollbacks(run) == [8, 6, 4]
    assert run.status.lr_factor == 0.3 * 0.3 * 0.3


def test_rotation_keeps_somewhere_further_back_to_go():
    run = train(fragile([9], 0.002, checkpoint={"every_steps": 2, "keep": 1}, nan={"rollbacks": 3}))
    first, second = rollbacks(run)
    assert second < first == 8


def test_a_new_failure_after_a_recovery_does_not_go_further_back():
    config = scaled({4: "nan", 15: "nan"}, checkpoint=EVERY_STEP, nan={"rollbacks": 2, "max_in_a_row": 1})
    at = {4: "set nan.max_in_a_row=2", 10: "set nan.max_in_a_row=1"}
    assert rollbacks(train(config, at=at, code=3)) == [3, 14]


def test_neither_a_rewind_nor_a_resume_resets_the_count():
    config = fragile([5], 0.005, checkpoint=EVERY_STEP, nan={"rollbacks": 1, "max_in_a_row": 1})
    run = train(config, at={10: ["rewind 2", "lr 0.01", "quit"]}, code=75)
    assert (run.status.step, run.status.rollbacks) == (2, 1)
    assert rollbacks(train(config, code=3)) == [4]


def test_a_checkpoint_that_is_damaged_or_gone_is_passed_over():
    config = fragile([9], 0.005, checkpoint=EVERY_STEP, nan={"rollbacks": 1})
    run = train(config, at={11: "quit"}, code=75)
    run.folder.checkpoint(8).write_bytes(b"damaged")
    run.folder.checkpoint(7).unlink()
    assert rollbacks(train(config)) == [6]


def test_a_spike_is_marked_once_and_its_checkpoints_are_not_healthy():
    run = train(scaled({9: 100, 10: 6, 11: 100}, checkpoint=EVERY_STEP))
    (spike,) = run.events(Spike)
    assert (spike.step, spike.loss) == (9, run.values("train/loss")[9]) and not rollbacks(run)
    assert [step for step in range(19) if not run.checkpoint(step)["info"]["healthy"]] == [9, 10, 11]


def test_a_spike_can_roll_back():
    config = fragile([9], 0.005, -1000, checkpoint={"every_steps": 4}, nan={"rollback_on_spike": True})
    run = train(config, "nan.rollbacks=1")
    assert rollbacks(run) == [8]
    assert_identical(run, train(config, at={8: "lr 0.3x"}))


def test_a_spike_alone_never_ends_a_run():
    run = train(scaled({9: 100}, nan={"rollback_on_spike": True, "rollbacks": 1}))
    assert rollbacks(run) == [6] and run.status.step == 18
    assert_identical(run, replay(run))


def test_what_counts_as_a_spike():
    assert spikes([1.0] * 20 + [9.9, 1, 1, 30, 1, 30]) == [23, 25]
    assert spikes([1.0] * 20 + [30], factor=None) == []
    assert spikes([-5.0] * 20 + [-0.4, -50, 100]) == [22]
    assert spikes([2.0] + [1e-4] * 500 + [0.05, 5]) == [502]  # noise near zero is none
    assert spikes([1.0] * 20 + [30] * 200 + [400]) == [20, 220]  # a loss that stays up is the new level
