"""Going back: live, by a resume, and into a fork."""

import csv
import shutil

import pytest
import torch

from tests.engine.jobs import replay
from tests.support.training import assert_identical, scripted, small_job, train
from tui_trainer.run.events import Scalars, Segment, StateChanged

JOB = small_job(checkpoint={"every_steps": 4, "keep": None}, scheduler="CosineAnnealingLR")


def epoch_table(run):
    with run.folder.epochs.open() as file:
        return [
            {key: row[key] for key in row if "/" in key or key in ("epoch", "step", "lr")}
            for row in csv.DictReader(file)
        ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def slowed_at_8():
    return train(JOB, at={8: ["lr 0.5x", "set train.clip_norm=0.2"]}, run_dir="twin")


@pytest.mark.parametrize("step", [0, 6, 8])
def test_a_rewind_alone_changes_nothing_in_the_end(step):
    assert_identical(train(JOB, at={14: f"rewind {step}"}), train(JOB, run_dir="twin"))


def test_a_rewind_keeps_live_settings_and_everything_follows_the_new_line(slowed_at_8):
    run = train(JOB, at={10: ["lr 0.5x", "set train.clip_norm=0.2"], 17: "rewind 8"})
    assert_identical(run, slowed_at_8)
    assert epoch_table(run) == epoch_table(slowed_at_8)
    assert max(block.step for block in run.events(Scalars) if block.segment == 1) == 17  # still there to draw
    abandoned = (run.folder.checkpoints / "abandoned").rglob("*.pt")
    assert sorted(path.name for path in abandoned) == ["step-00000012.pt", "step-00000016.pt"]


def test_best_last_status_and_the_next_resume_follow_a_rewind():
    config = scripted([1, 3, 2, 9, 4, 5], checkpoint={"keep": None})
    run = train(config, at={5: ["rewind 3", "quit"]}, code=75)
    assert torch.load(run.folder.best, weights_only=True)["step"] == run.status.best.step == 2
    assert run.checkpoint()["step"] == run.status.step == run.status.checkpoint_step == 3
    assert run.status.metrics["val/score"] == 2 and len(epoch_table(run)) == 3
    assert "continuing from step 3" in train(config).log


def test_a_paused_run_stays_paused():
    run = train(JOB, at={9: ["pause", "rewind 4", "pause", "continue"]})
    assert [text for _, _, text in run.answers()][1:] == [
        "back at step 4",
        "the run is already paused",
        "going on from step 4",
    ]
    assert [change.state for change in run.events(StateChanged)] == [
        "running",
        "paused",
        "running",
        "finished",
    ]


@pytest.mark.parametrize("step", ["5", "9" * 5000], ids=["between", "absurd"])
def test_a_step_without_a_checkpoint_is_refused_with_those_that_have_one(step):
    run = train(JOB, at={9: f"rewind {step}"})
    assert run.answers() == [
        (f"rewind {step}", False, f"step {step} has no checkpoint; these steps do: 0, 4, 6, 8")
    ]
    assert len(run.events(Segment)) == 1


def test_a_damaged_checkpoint_is_refused_and_training_goes_on():
    train(JOB, at={9: "quit"}, code=75).folder.checkpoint(4).write_bytes(b"damaged")
    run = train(JOB, at={10: "rewind 4"})
    assert not run.answers()[-1][1] and "damaged" in run.answers()[-1][2]
    assert_identical(run, train(JOB, run_dir="twin"))


def test_resuming_from_an_older_checkpoint_is_a_rewind(slowed_at_8):
    run = train(JOB, at={10: ["lr 0.5x", "set train.clip_norm=0.2"]})
    run = train(None, resume=run.folder.checkpoint(8))
    assert run.events(Segment)[-1].cause == "rewind"
    assert_identical(run, slowed_at_8)
    assert epoch_table(run) == epoch_table(slowed_at_8)


def test_an_abandoned_line_can_be_taken_up_again():
    run = train(JOB, at={17: ["rewind 4", "lr 0.1x"]}, run_dir="run")
    (abandoned,) = (run.folder.checkpoints / "abandoned").rglob("step-00000016.pt")
    run = train(None, resume=abandoned)
    assert_identical(run, train(JOB, at={16: "lr 0.1x"}))
    assert_identical(run, replay(run))


def test_a_fork_leaves_its_parent_untouched_and_needs_it_no_more(tmp_path):
    parent = train(JOB, at={3: "lr 0.5x", 10: "lr 0.1x"}, run_dir="parent")
    before = contents(parent.path)
    fork = train(
        None,
        "train.clip_norm=0.2",
        resume=parent.folder.checkpoint(8),
        run_dir="fork",
        at={13: "quit"},
        code=75,
    )
    assert contents(parent.path) == before
    shutil.rmtree(parent.path)
    fork = train(None, resume="fork")
    twin = train(JOB, at={3: "lr 0.5x", 8: "set train.clip_norm=0.2"})
    assert_identical(fork, twin)
    assert epoch_table(fork) == epoch_table(twin)
    assert_identical(fork, replay(fork))
