import os
import time
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from tests.faults.job import RUN, group_of, is_gone, wait_until_gone
from tests.support.process import PATIENCE_SECONDS, wait_for
from tests.support.training import assert_identical, train
from tui_trainer.run import events

slow = pytest.mark.slow


def signal_twice(job, process, number):
    """The two are apart, or the system would merge them."""
    for _ in range(2):
        os.killpg(process.pid, number)
        beat = job.status.heartbeat
        job.wait_for(lambda status, beat=beat: status.heartbeat > beat)


@pytest.mark.parametrize(
    ("number", "place"),
    [
        (SIGTERM, "save"),
        pytest.param(SIGINT, "val", marks=slow),
        pytest.param(SIGTERM, "loading", marks=slow),
    ],
)
def test_a_signal_to_the_whole_group_saves_and_leaves_nothing_behind(job, number, place):
    process = job.start("data.workers=2")
    job.hold(place)
    group = group_of(process.pid)
    assert len(group) >= 3
    signal_twice(job, process, number)
    job.release(place)
    stdout, stderr = process.communicate(timeout=PATIENCE_SECONDS)

    assert (process.returncode, stderr) == (128 + number, "")
    assert all(map(is_gone, group))
    assert f"received {number.name}" in stdout
    assert f"Continue with: tui-trainer --resume {RUN}" in stdout
    job.assert_saved_where_it_left()
    job.assert_continues_exactly()


@slow
def test_only_a_late_ctrl_c_gets_out_of_a_step_that_hangs(job):
    process = job.start("data.workers=2")
    job.hold("train")
    group = group_of(process.pid)
    signal_twice(job, process, SIGINT)
    time.sleep(5)
    signal_twice(job, process, SIGTERM)
    assert process.poll() is None

    os.killpg(process.pid, SIGINT)
    assert process.wait(PATIENCE_SECONDS) == 130
    wait_until_gone(*group)
    assert job.status.state == "interrupted"
    assert "did not wait for the step to end" in job.status.reason
    job.release("train")
    job.assert_continues_exactly()


def test_sigusr1_saves_and_goes_on_and_a_hang_up_changes_nothing(job):
    process = job.start("data.workers=1", "checkpoint.every_epochs=null")
    os.killpg(process.pid, SIGUSR1)
    (answer,) = job.wait_for(lambda status: status.answers).answers
    assert (answer.command, answer.source, answer.ok) == ("save", "SIGUSR1", True)
    os.killpg(process.pid, SIGHUP)
    job.assert_goes_on()
    assert job.checkpoint(answer.step)["step"] == answer.step


def test_after_sigkill_the_same_command_continues_from_the_newest_whole_checkpoint(job):
    process = job.start("data.workers=2")
    job.hold("save")
    group = group_of(process.pid)
    process.send_signal(SIGKILL)
    wait_until_gone(*group)
    job.release("save")
    assert job.status.state == "lost"
    newest = max(job.folder.checkpoint_steps())

    Path("slowly").unlink()
    train("job.yaml", at={newest + 1: "quit"}, code=75)
    assert [(segment.cause, segment.step) for segment in job.events(events.Segment)] == [
        ("start", 0),
        ("resume", newest),
    ]
    assert not list(job.path.rglob("*.unfinished"))
    job.assert_continues_exactly()


@slow
def test_sigkill_while_the_run_is_finishing(job, cli):
    process = cli.start("job.yaml", "train.steps=10")
    job.hold("finish")
    process.kill()
    process.wait()
    job.release("finish")
    Path("slowly").unlink()
    assert_identical(train("job.yaml", "train.steps=10"), train("job.yaml", "train.steps=10", fresh=True))


@slow
def test_a_signal_before_training_begins_leaves_no_folder(job, cli):
    process = cli.start("job.yaml")
    job.hold("setup")
    process.terminate()
    assert process.wait(PATIENCE_SECONDS) == 143
    assert not Path("runs").exists()


@slow
def test_a_reader_that_stalls_holds_up_neither_training_nor_the_end(job):
    process = job.start()
    job.do("train", "print('x' * 500_000)")
    wait_for(lambda: "x" * 1000 in job.log)
    job.assert_goes_on()
    process.terminate()
    assert process.wait(PATIENCE_SECONDS) == 143
    job.assert_saved_where_it_left()


def test_quit_after_minutes_leaves_in_time_and_a_requeued_job_goes_on(job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    Path("slowly").unlink()
    train("job.yaml", "quit_after_minutes=0.005", "seed=null", code=75)
    job.assert_saved_where_it_left()
    left_at = job.status.step

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    again = train("job.yaml", "seed=null", at={left_at + 1: "quit"}, code=75)
    assert (again.path, again.status.step) == (job.path, left_at + 1)
