"""A live run's folder is moved, deleted, or taken by another run."""

import csv
import os
import shutil
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import pytest
import torch

from tests.faults.job import RUN
from tests.support.process import PATIENCE_SECONDS, wait_for, wait_for_status
from tests.support.training import Trained, assert_identical, train
from tui_trainer.run.read.reader import read_status

slow = pytest.mark.slow
RESCUED = f"{RUN}.rescued"


def delete_while_stopped(process, path):
    process.send_signal(SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    shutil.rmtree(path)


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def goes_on(path, steps=15):
    step = wait_for_status(path, lambda status: True).step
    assert wait_for_status(path, lambda now: not now.live or now.step >= step + steps).state == "running"


def leave(process):
    process.terminate()
    stdout, stderr = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == 143, stderr
    return stdout, stderr


def assert_whole(path):
    """It was saved where it left, and goes on to the very result of a run that nothing befell."""
    run = Trained(path)
    assert run.checkpoint()["step"] == run.status.step
    with run.folder.epochs.open() as table:
        assert [int(row["epoch"]) for row in csv.DictReader(table)] == list(range(1, run.status.epoch + 1))
    Path("slowly").unlink(missing_ok=True)
    limit = f"train.steps={run.status.step + 9}"
    assert_identical(train(None, limit, resume=path), train("job.yaml", limit, run_dir="unbroken"))


def tensorboard_steps(path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [point.step for point in EventAccumulator(f"{path}/tensorboard").Reload().Scalars("train/loss")]


def test_a_moved_run_goes_on_in_its_new_place(job, cli):
    process = job.start()
    job.hold("save")
    Path(RUN).rename("runs/renamed")  # under a checkpoint that is being written
    job.release("save")
    goes_on("runs/renamed")
    Path("runs").rename("kept")
    assert cli.run("ctl", "kept/renamed", "save").stdout.startswith("saved step-")
    stdout, stderr = leave(process)

    assert f"{RUN} was moved, and the run goes on in runs/renamed" in stdout
    assert "Continue with: tui-trainer --resume kept/renamed" in stdout
    assert (stderr, Path("runs").exists(), list(Path().rglob("*.unfinished"))) == ("", False, [])
    assert_whole("kept/renamed")


def test_a_deleted_run_is_rescued_and_leaves_its_successor_alone(job):
    process = job.start()
    delete_while_stopped(process, RUN)
    Path("slowly").unlink()
    assert train("job.yaml", at={3: "quit"}, code=75).path == job.path
    before = contents(RUN)
    Path("slowly").touch()
    process.send_signal(SIGCONT)

    assert f"{RUN} was deleted: the run is rescued, and goes on in {RESCUED}" in process.stderr.readline()
    wait_for_status(RESCUED, lambda status: [answer.ok for answer in status.answers] == [True])
    goes_on(RESCUED)
    assert read_status(Trained(RESCUED).folder).live
    assert f"--resume {RESCUED}" in leave(process)[0]
    assert contents(RUN) == before
    assert "new run in" in Trained(RESCUED).log
    assert_whole(RESCUED)


@slow
def test_a_folder_that_was_emptied_and_taken_is_left_alone(job):
    process = job.start("--run-dir", RUN)
    process.send_signal(SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    for path in list(job.path.iterdir()):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("slowly").unlink()
    train("job.yaml", run_dir=RUN, at={3: "quit"}, code=75)
    before = contents(RUN)
    process.send_signal(SIGCONT)
    leave(process)
    assert contents(RUN) == before
    assert_whole(RESCUED)


@slow
@pytest.mark.parametrize("place", ["save", "finish"])
def test_the_best_weights_outlast_a_deletion(job, cli, place):
    words = ["train.steps=30", "final_weights=best", "monitor.name=val/loss", "monitor.mode=max"]
    process = cli.start("job.yaml", *words)
    if place == "save":
        job.wait_until_training()
    job.hold(place)
    delete_while_stopped(process, "runs")
    process.send_signal(SIGCONT)
    job.release(place)
    assert process.wait(PATIENCE_SECONDS) == 0

    Path("slowly").unlink()
    unbroken, rescued = train("job.yaml", *words, run_dir="unbroken"), Trained(RESCUED)
    assert_identical(rescued, unbroken)
    assert torch.load(rescued.folder.best)["step"] == unbroken.status.best.step < 12
    assert contents(rescued.folder.source).keys() and not job.path.exists()


@slow
def test_tensorboard_and_saved_batches_go_along(job):
    process = job.start("log.tensorboard=true")
    Path(RUN).rename("moved")
    goes_on("moved")
    delete_while_stopped(process, "moved")
    process.send_signal(SIGCONT)
    goes_on("moved.rescued")
    Path("moved.rescued").rename("last")
    job.do("train", "import sys; sys._getframe(2).f_locals['batch'][0].data.fill_(float('nan'))")
    assert Path("last", wait_for_status("last", lambda status: status.diagnosis).diagnosis.file).exists()
    leave(process)
    assert tensorboard_steps("last") == list(range(1, Trained("last").status.step + 1))
    assert not [path for path in (job.path, Path("moved"), Path("moved.rescued")) if path.exists()]


@slow
def test_several_ranks(job):
    process = job.start("devices=2")
    Path(RUN).rename("moved")
    goes_on("moved")
    delete_while_stopped(process, "moved")
    process.send_signal(SIGCONT)
    goes_on("moved.rescued")
    leave(process)
    run = Trained("moved.rescued")
    assert run.checkpoint()["step"] == run.status.step == len(run.values("train/loss"))
    assert not (job.path.exists() or Path("moved").exists())


@slow
def test_folds_go_with_their_whole(job, cli):
    words = ["folds.k=3", "data.val=null", "train.steps=40"]
    process = job.start(*words)
    Path(RUN).rename("moved")
    wait_for_status("moved", lambda status: status.fold == 2 and status.step >= 1)
    delete_while_stopped(process, "moved")
    process.send_signal(SIGCONT)
    assert process.wait(PATIENCE_SECONDS) == 0, process.stderr.read()

    Path("slowly").unlink()
    unbroken, rescued = train("job.yaml", *words, run_dir="unbroken"), Trained("moved.rescued")
    assert rescued.folder.table("fold").read_text() == unbroken.folder.table("fold").read_text()
    for name in ("fold-1", "fold-2", "fold-3"):
        assert_identical(Trained(rescued.path / name), Trained(unbroken.path / name))
    assert not (job.path.exists() or Path("moved").exists())


@slow
@pytest.mark.parametrize("attached", [False, True])
def test_the_dashboard_follows_its_run(job, terminal, attached):
    if attached:
        job.start()
    terminal.run(*(["attach", RUN] if attached else ["job.yaml"]))
    trainer = job.wait_until_training()
    terminal.wait_for("(?i)running")
    Path(RUN).rename("moved")
    terminal.press("l")
    wait_for_status("moved", lambda status: status.lr_factor == 0.5)
    trainer.suspend()
    wait_for(lambda: trainer.status() == "stopped")
    shutil.rmtree("moved")
    trainer.resume()
    terminal.wait_for("moved was deleted")
    terminal.press("l")
    wait_for_status("moved.rescued", lambda status: status.lr_factor == 0.25)
    assert not (job.path.exists() or Path("moved").exists())
