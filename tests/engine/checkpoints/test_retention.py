from hypothesis import given
from hypothesis import strategies as st

from tui_trainer.config.sections import CheckpointSettings
from tui_trainer.engine.checkpoints.store import steps_to_keep
from tui_trainer.run.events import CheckpointInfo


def info(step, **fields):
    """Times run backwards, as a wrong clock may have it."""
    usual = {"epoch": step, "time": -step, "size": 1, "healthy": True, "pinned": False, "best_step": None}
    return CheckpointInfo(step=step, **usual | fields)


def kept(infos, rolled_back_to=None, **settings):
    return sorted(steps_to_keep(infos, CheckpointSettings(**settings), rolled_back_to))


def test_the_newest_are_kept_by_step():
    infos = [info(step) for step in (30, 0, 20, 10)]
    assert kept(infos, keep=2) == [20, 30]
    assert kept(infos, keep=None) == [0, 10, 20, 30]


def test_unhealthy_checkpoints_never_rotate_out_the_last_healthy_one():
    assert kept([info(step, healthy=step < 3) for step in range(9)], keep=2) == [2, 7, 8]


def test_each_kept_checkpoint_keeps_its_best():
    infos = [info(1), info(2, best_step=1, pinned=True), info(3), info(4), info(5, best_step=3)]
    assert kept(infos, keep=1) == [1, 2, 3, 5]


def test_milestones_and_the_next_resort_after_a_rollback():
    infos = [info(step, seconds=1000.0 * step) for step in range(10)]
    assert kept(infos, keep=1, keep_every_epochs=4) == [4, 8, 9]
    assert kept(infos, keep=1, keep_every_hours=0.75) == [3, 6, 9]
    assert kept(infos, rolled_back_to=5, keep=1) == [4, 9]


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), max_size=20), st.integers(1, 3))
def test_rotating_after_each_save_never_drops_what_is_needed(saves, keep):
    on_disk, best, promised, last_healthy = [], None, set(), set()
    for step, (healthy, pinned, is_best) in enumerate(saves):
        best = step if is_best else best
        promised |= {step, best} if pinned else set()
        last_healthy = {step} if healthy else last_healthy
        on_disk.append(info(step, healthy=healthy, pinned=pinned, best_step=best))
        steps = kept(on_disk, keep=keep)
        on_disk = [saved for saved in on_disk if saved.step in steps]
        there = {saved.step for saved in on_disk} | {None}
        assert there >= {step, best, *promised, *last_healthy, *(saved.best_step for saved in on_disk)}
        assert len(there - promised) <= 2 * (keep + 1) + 1
