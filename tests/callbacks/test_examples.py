from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.callbacks.tools import assert_resumes_exactly
from tests.support.training import train

CONFIGS = Path(__file__).parents[2] / "configs"
QUIET = ("device=cpu", "log.system=false")

# Each is cut to a few steps, in which all of its techniques still act.
SHORTENED = {
    "distill": [
        "train={epochs: 3, steps_per_epoch: 4}",
        "groups.first.frozen_until_epoch=3",
        "scheduler.patience=0",
    ],
    "kfold_rnn": ["folds={k: 5, current: 2}", "train.epochs=2", "data.batch_size=256"],
    "autoencoder": ["train={epochs: 2, steps_per_epoch: 5}", "callbacks.noise.std.steps=8"],
    "image_fit": [
        "train={steps: 12, steps_per_epoch: 4}",
        "model.width=16",
        "loss.weights.edges.after=0",
        "callbacks.prune={every_steps: 3, function: {psnr: 7}}",
    ],
    "curriculum": ["train.epochs=2", "data.train.samples=320", "callbacks.curriculum.every_steps=2"],
}


@pytest.mark.parametrize("name", SHORTENED)
def test_each_example_resumes_exactly_from_mid_epoch(name):
    assert_resumes_exactly(CONFIGS / f"{name}.yaml", *QUIET, *SHORTENED[name], stops=[7])


def test_image_fit_takes_the_users_picture():
    Image.effect_mandelbrot((50, 30), (-2, -1, 1, 1), 20).save("mine.png")
    run = train(CONFIGS / "image_fit.yaml", *QUIET, *SHORTENED["image_fit"], "vars.picture.file=mine.png")
    with Image.open(next(run.path.glob("images/picture-*.png"))) as drawn:
        assert drawn.size == (48, 32)


def learnt(name, *overrides):
    run = train(CONFIGS / f"{name}.yaml", *QUIET, *overrides)
    return run, {row.name: row.value for row in run.history()}


@pytest.mark.slow
def test_the_student_learns_and_stops_at_the_rates_floor():
    run, last = learnt("distill")
    assert "stop.min_lr" in run.ending.reason
    assert last["test/accuracy"] > 0.96


@pytest.mark.slow
def test_the_gru_learns():
    _, last = learnt("kfold_rnn", "folds={k: 5, current: 1}")
    assert last["test/top3"] >= last["test/accuracy"] > 0.93


@pytest.mark.slow
def test_the_autoencoder_learns_a_code_that_tells_the_digit():
    _, last = learnt("autoencoder", "train.epochs=40")
    assert last["val/clean/probe/accuracy"] > 0.85
    assert last["val/clean/ema_0.99/psnr"] > last["val/noisy/ema_0.99/psnr"] > 14


@pytest.mark.slow
def test_the_picture_is_fitted_and_tiles_are_pruned():
    run, last = learnt("image_fit")
    assert last["val/psnr"] > 40
    assert last["train/tiles"] < 144
    assert torch.tensor(list(run.values("train/weight/edges").values())).diff().min() >= 0


@pytest.mark.slow
def test_recall_ends_on_its_target_at_the_full_length():
    run, last = learnt("curriculum")
    assert "reached its target" in run.ending.reason
    assert (last["curriculum/length"], last["val/accuracy"] > 0.98) == (8, True)
