import errno
import threading
from pathlib import Path

import pytest
import torch

from tests.support.process import wait_for
from tests.support.training import assert_identical, small_job, train
from tui_trainer.engine.checkpoints.file import Storage, write_tensors
from tui_trainer.engine.state import JobState
from tui_trainer.run import events
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.history import history
from tui_trainer.run.status import read_snapshot

EVERY_STEP = ("checkpoint.every_steps=1", "checkpoint.keep=null")


def test_rotation_keeps_the_newest_the_best_and_those_saved_by_hand():
    run = train(small_job(), "checkpoint.every_steps=1", "checkpoint.keep=2", at={4: "save"})
    best = run.status.best.step
    named_as_best = run.checkpoint(17)["info"]["best_step"]
    assert run.folder.checkpoint_steps() == sorted({4, 17, 18, best, named_as_best})
    assert run.folder.last.readlink() == Path("step-00000018.pt")
    assert run.folder.best.readlink() == Path(f"step-{best:08d}.pt")
    announced = set()
    for change in run.events(events.Checkpoints):
        announced = announced - set(change.removed) | {info.step for info in change.saved}
    assert sorted(announced) == run.folder.checkpoint_steps()


def test_training_goes_on_while_a_consistent_snapshot_is_written(monkeypatch):
    write, folder = write_tensors, RunFolder(Path("slow disk").absolute())

    def write_late(path, checkpoint):
        if checkpoint["step"] == 6:
            wait_for(lambda: read_snapshot(folder).step >= 11, "later steps")
        write(path, checkpoint)

    reference = train(small_job(), *EVERY_STEP)
    monkeypatch.setattr(Storage, "write", staticmethod(write_late))
    run = train(small_job(), "checkpoint.keep=null", run_dir=folder.path)
    late, prompt = run.checkpoint(6), reference.checkpoint(6)
    torch.testing.assert_close(late["model"], prompt["model"], rtol=0, atol=0)
    assert repr(late["state"]["optimizer"]) == repr(prompt["state"]["optimizer"])


class Wide(torch.nn.Sequential):
    """Large enough for its snapshots to share their memory."""

    def __init__(self):
        super().__init__(torch.nn.Linear(4, 6000), torch.nn.Tanh(), torch.nn.Linear(6000, 3))


def test_a_best_checkpoint_that_found_no_room_is_written_later_as_it_was(monkeypatch):
    write, weights, refusals = write_tensors, {}, [OSError(errno.ENOSPC, "no space")] * 3

    def write_unless_full(path, checkpoint):
        weights.setdefault(checkpoint["step"], checkpoint["model"]["0.weight"])
        if checkpoint["step"] == 6 and refusals:
            raise refusals.pop()
        write(path, checkpoint)

    job = small_job(model={"_target_": f"{__file__}:Wide"}, train={"steps": 10})
    monkeypatch.setattr(Storage, "write", staticmethod(write_unless_full))
    run = train(job, *EVERY_STEP)
    assert run.folder.checkpoint_steps() == [0, 1, 2, 3, 4, 5, 6, 9, 10]
    assert len({weights[step].data_ptr() for step in range(2, 7)}) <= 3  # its own, and its two moments'
    monkeypatch.setattr(Storage, "write", staticmethod(write))
    for step in (4, 6, 9):
        alone = train(job, f"train.steps={step}", fresh=True)
        torch.testing.assert_close(run.checkpoint(step)["model"], alone.weights(), rtol=0, atol=0)


def test_one_save_is_in_flight_and_the_journal_is_ahead_of_it(monkeypatch):
    capture, write, log = JobState.capture, write_tensors, []

    def note_snapshot(*arguments, **options):
        log.append("snapshot")
        return capture(*arguments, **options)

    def note_write(path, checkpoint):
        assert threading.current_thread().name != "engine"
        journalled = {0, *(row.step for row in history(RunFolder.around(path).journal))}
        assert checkpoint["step"] in journalled
        write(path, checkpoint)
        log.append("written")

    monkeypatch.setattr(JobState, "capture", note_snapshot)
    monkeypatch.setattr(Storage, "write", staticmethod(note_write))
    train(small_job(), *EVERY_STEP)
    assert log == ["snapshot", "written"] * 19


def test_going_back_moves_later_checkpoints_aside_and_one_of_them_can_be_resumed():
    unbroken = train(small_job(), run_dir="unbroken")
    run = train(small_job(), *EVERY_STEP, at={10: "quit"}, code=75)
    train(None, resume=run.folder.checkpoint(3), at={4: "quit"}, code=75)
    assert run.folder.checkpoint_steps() == [0, 1, 2, 3, 4]
    (abandoned,) = run.folder.checkpoints.glob("abandoned/*/step-00000009.pt")
    assert_identical(train(None, resume=abandoned), unbroken)


@pytest.mark.parametrize("lost", ["the checkpoint's event", "the links"])
def test_a_crash_right_after_a_checkpoint_appeared(lost):
    run = train(small_job(), at={8: "quit"}, code=75)
    if lost == "the links":
        run.folder.last.unlink()
        run.folder.best.unlink()
    else:
        journal = run.folder.journal.read_bytes()
        run.folder.journal.write_bytes(journal[: journal.rindex(b'{"type":"checkpoints"')])
    train(small_job(), at={9: "quit"}, code=75)
    assert "continuing from step 8" in run.log
    assert (run.checkpoint()["step"], run.folder.best.readlink().name) == (9, "step-00000006.pt")
    assert_identical(train(small_job()), train(small_job(), fresh=True))


def test_going_back_needs_no_room_on_the_disk(monkeypatch):
    mkdir = Path.mkdir

    def no_room(path, *arguments, **options):
        if "abandoned" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", no_room)
    run = train(small_job(), "checkpoint.keep=null", at={13: "rewind 6"})
    assert (run.folder.checkpoints / "abandoned-segment-001-step-00000012.pt").exists()
    assert_identical(run, train(small_job()))
