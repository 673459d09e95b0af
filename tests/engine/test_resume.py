import itertools

import pytest
import torch

from tests.support.training import assert_identical, part, small_job, train

BUSY = {
    "scheduler": {"_target_": "OneCycleLR", "max_lr": 0.05},
    "train": {"epochs": 3, "accumulate": 2, "warmup_steps": 3, "clip_norm": 1.0, "steps_per_epoch": 4},
    "evaluation": {"every_steps": 3, "at_start": True},
    "precision": "fp16",
    "final_weights": "best",
}


@pytest.mark.parametrize(("keys", "steps"), [({}, 18), (BUSY, 12)], ids=["plain", "busy"])
def test_a_run_stopped_at_every_step_equals_an_unbroken_one(keys, steps):
    config = small_job(**keys)
    unbroken = train(config, run_dir="unbroken")
    for step in range(1, steps + 1):
        assert train(config, at={step: "quit"}, code=75).status.step == step
    resumed = train(config)
    assert_identical(resumed, unbroken)
    assert columns_but_time(resumed) == columns_but_time(unbroken)


def columns_but_time(run):
    header, *rows = (line.split(",") for line in run.folder.epochs.read_text().splitlines())
    return [[cell for name, cell in zip(header, row, strict=True) if name != "seconds"] for row in rows]


def test_stopping_after_validation_and_again_right_after_the_resume():
    unbroken = train(small_job(), run_dir="unbroken")
    for steps in (6, 12):
        train(small_job(train={"steps": steps}), run_dir="run")
        left = train(small_job(quit_after_minutes=1e-9), run_dir="run", code=75)
        assert left.status.step == steps
    assert_identical(train(small_job(), run_dir="run"), unbroken)


def test_the_number_of_workers_changes_nothing():
    unbroken = train(small_job(), run_dir="unbroken")
    for step, workers in zip((2, 6, 7, 15), itertools.cycle((2, 0, 1))):
        train(small_job(), f"data.workers={workers}", at={step: "quit"}, code=75)
    assert_identical(train(small_job(), "data.workers=2"), unbroken)


def test_a_step_class_is_saved_with_the_run():
    config = small_job(step=part("Annealed"), metrics=[])
    train(config, at={7: "quit"}, code=75)
    resumed = train(config)
    assert list(resumed.values("train/calls").values()) == list(range(1, 19))
    assert_identical(resumed, train(config, fresh=True))


def test_a_checkpoint_loads_with_weights_only_and_holds_the_bare_model():
    run = train(small_job(), at={7: "quit"}, code=75)
    checkpoint = torch.load(run.path / "checkpoints/step-00000007.pt", weights_only=True)
    assert (checkpoint["format"], checkpoint["step"]) == (1, 7)
    assert "0.weight" in checkpoint["model"]
    assert run.folder.last.resolve() == run.folder.checkpoint(7)


def test_rotation_keeps_the_newest_those_saved_by_hand_and_one_every_few_epochs():
    config = small_job(
        data={"train": part("points", count=4)},
        train={"epochs": 12},
        checkpoint={"keep": 2, "keep_every_epochs": 5},
        monitor={"name": "train/loss", "mode": "max"},
        model=part("net"),
    )
    run = train(config, at={3: "save"})
    assert run.status.best.step == 1
    assert run.folder.checkpoint_steps() == [1, 3, 5, 10, 11, 12]
