"""A full disk, no memory, and exceptions."""

import errno
import os
import sys
from pathlib import Path
from signal import SIGUSR1

import psutil
import pytest

from tests.faults.job import RUN, group_of, wait_until_gone
from tests.support.process import PATIENCE_SECONDS
from tests.support.training import small_job, train
from tui_trainer.engine.checkpoints.file import read_checkpoint
from tui_trainer.launch.failures import explain

slow = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="limits another process's resources")

NO_ROOM = os.strerror(errno.EFBIG)


def limit_files(process, size):
    """To a process this is a full disk: the system cuts its writes short, and then refuses them."""
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))


def saved_files(job):
    return {step: job.folder.checkpoint(step).read_bytes() for step in job.folder.checkpoint_steps()}


@on_linux
def test_a_full_disk_stops_nothing_and_loses_nothing(job, cli):
    process = job.start()
    limit_files(process, 8000)  # less than a checkpoint, and than the journal
    job.wait_for(lambda status: status.alerts.keys() == {"save", "journal"})
    before = saved_files(job)
    job.assert_goes_on()
    assert f"checkpoints cannot be saved ({NO_ROOM})" in cli.run("status", RUN).stdout
    assert f"not saved: {NO_ROOM}" in cli.run("ctl", RUN, "save", code=1).stderr
    assert saved_files(job) == before
    assert [read_checkpoint(job.folder.checkpoint(step))["step"] for step in before] == list(before)

    limit_files(process, psutil.RLIM_INFINITY)
    job.wait_for(lambda status: not status.alerts and status.checkpoint_step > max(before))
    assert "saving works again" in job.log

    limit_files(process, job.folder.journal.stat().st_size + 10)  # in the middle of a line
    process.send_signal(SIGUSR1)
    job.wait_for(lambda status: "save" in status.alerts)
    process.terminate()
    assert process.wait(PATIENCE_SECONDS) == 1
    assert (job.status.state, job.status.reason) == (
        "failed",
        f"left by SIGTERM, but the last save failed: {NO_ROOM}",
    )
    job.assert_continues_exactly()


def test_a_run_that_ends_on_a_full_disk_does_not_exit_0_and_finishes_later(job, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("slowly").unlink()
    train("job.yaml", "train.steps=9", at={3: "quit"}, code=75)
    with monkeypatch.context() as patch:
        patch.setattr("tui_trainer.engine.checkpoints.file.replacing", no_room)
        assert (
            "the last save failed: No space left" in train("job.yaml", "train.steps=9", code=1).ending.reason
        )
    assert not job.folder.model.exists()
    assert train("job.yaml", "train.steps=9").path == job.path
    job.assert_continues_exactly()


@pytest.mark.parametrize(
    ("place", "code", "cause"),
    [
        ("train", "torch.empty(1 << 60, dtype=torch.uint8)", "out of memory (RuntimeError: "),
        pytest.param("val", "1 / 0", "ZeroDivisionError: division by zero", marks=slow),
        pytest.param("loading", "open('gone.png')", "No such file or directory: 'gone.png'", marks=slow),
        pytest.param("loading", "os.kill(os.getpid(), 9)", "exited unexpectedly", marks=slow),
    ],
    ids=["out of memory", "in validation", "in a worker", "a worker is killed"],
)
def test_a_failure_names_its_cause_and_keeps_a_consistent_state(job, place, code, cause):
    process = job.start(f"data.workers={int(place == 'loading')}")
    group = group_of(process.pid)
    job.do(place, code)
    stderr = process.communicate(timeout=PATIENCE_SECONDS)[1]

    assert (process.returncode, job.status.state) == (1, "failed")
    assert cause in job.status.reason
    assert "Traceback" in stderr
    assert "Traceback" in job.log
    wait_until_gone(*group)
    if place == "val":  # the steps before it are whole
        assert job.checkpoint()["step"] == job.status.step
    job.assert_continues_exactly()


def test_an_evaluation_by_hand_that_fails_costs_no_step():
    def step(model, batch, context):
        assert context.training or context.step != 4
        return context.loss(model(batch[0]), batch[1])

    assert train(small_job(step=step, metrics=[]), at={4: "eval"}, code=1).checkpoint()["step"] == 4


def test_the_reason_is_the_line_that_names_the_fault():
    try:
        raise RuntimeError("CUDA error: device-side assert triggered\nFor debugging consider this.\n")
    except RuntimeError as error:
        assert explain(error)[0].reason == "RuntimeError: CUDA error: device-side assert triggered"
