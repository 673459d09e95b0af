"""Commands reach all ranks at the same step."""

import pytest

from tests.launch.distributed.support import notes, part, plain_job
from tests.support.training import assert_identical, see_to_the_end, small_job, train
from tui_trainer.launch.resolve.replaying import claim_replay
from tui_trainer.run.events import Answered, Evaluated


def witnessed(directory, **callbacks):
    return small_job(callbacks=callbacks | {"witness": part("Witness", directory=str(directory))})


def states(directory, rank):
    return [state | {"collectives": None} for state in notes(directory, rank)]


def test_every_action(two, tmp_path):
    script = {
        1: ["lr 0.5x", "save"],
        3: ["set optimizer.weight_decay=0.3", "eval", "pause", "continue", "pin 0"],
        5: ["rewind 99", "rewind 2"],
        7: "stop",
    }
    run = two.train(witnessed(tmp_path), "train.epochs=9", at=script)
    seen = states(tmp_path, 0)
    assert seen == states(tmp_path, 1)
    assert [state["step"] for state in seen] == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 7, 8]
    assert [state["lr"] for state in seen] == [0.01] * 2 + [0.005] * 10
    # A command waits for the next step, or here for the evaluation that ends the epoch.
    assert [state["decay"] for state in seen] == [0.01] * 3 + [0.3] * 9
    assert [command for command, ok, _ in run.answers() if not ok] == ["rewind 99"]
    assert len(run.answers()) == 10
    assert [event.step for event in run.events(Evaluated) if event.cause == "request"] == [3]
    assert (run.status.state, run.status.step) == ("finished", 8)


@pytest.mark.slow
def test_a_signal_to_a_follower_saves_or_ends_them_all(two, tmp_path):
    save, leave = part("Mishap", what="SIGUSR1", step=1), part("Mishap", what="SIGTERM", step=4)
    config = witnessed(tmp_path, save=save, leave=leave, slow=part("Slow"))
    run = two.train(config, "train.epochs=1000", code=143)
    two.close()  # a process heeds only its first SIGTERM
    assert states(tmp_path, 0) == states(tmp_path, 1)
    assert run.checkpoint()["step"] == run.status.step == len(states(tmp_path, 1))
    assert [(answer.source, answer.ok) for answer in run.events(Answered)] == [
        ("SIGUSR1", True),
        ("SIGTERM", True),
    ]


def test_a_callback_may_stop_the_run_from_one_rank(two, tmp_path):
    run = two.train(witnessed(tmp_path, stop=part("Mishap", what="send stop", step=4)))
    assert (run.status.reason, run.status.step) == ("stopped by callback", 5)
    assert states(tmp_path, 0) == states(tmp_path, 1)


def test_what_callbacks_send_on_all_ranks_happens_once(two):
    callbacks = {
        f"{action[:2]}{rank}": part("Mishap", what=f"send {action}", step=1, on=rank)
        for action in ("eval", "lr 0.5x")
        for rank in (0, 1)
    }
    run = two.train(small_job(callbacks=callbacks))
    assert sorted(command for command, _, _ in run.answers()) == ["eval", "lr 0.5x"]
    assert run.values("lr")[2] == 0.005


def test_rank_0_decides_on_a_figure_that_differs_by_rank(two):
    config = plain_job(callbacks={"score": part("OwnScore")}, monitor={"name": "score", "mode": "max"})
    run = two.train(config, "stop.patience=2", "train.epochs=9")
    assert run.status.epoch == 4 and "stopped early" in run.status.reason


def test_a_rollback_takes_all_ranks_back(two, tmp_path):
    witness = {"witness": part("Witness", directory=str(tmp_path))}
    config = plain_job(train=part("numbered", poisoned=11), callbacks=witness)
    run = two.train(config, "nan.max_in_a_row=1", "nan.rollbacks=1", code=3)
    assert run.status.rollbacks == 1
    assert states(tmp_path, 0) == states(tmp_path, 1)


@pytest.mark.slow
def test_a_replay_is_exact():
    run = train(small_job(devices=2), at={1: "lr 0.5x", 4: "eval"})
    assert_identical(see_to_the_end(claim_replay(run.folder, run.path.with_name("again"))), run)
