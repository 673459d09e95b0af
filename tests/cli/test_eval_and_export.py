import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.cli.parts import Tied, own
from tests.support.parts import net, points
from tests.support.training import part, scripted, small_job, train


def assert_same(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def loss_of(weights, dataset):
    model = net(batch_norm=True).eval()
    model.load_state_dict(weights)
    inputs, labels = dataset.tensors
    return functional.cross_entropy(model(inputs), labels).item()


@pytest.fixture
def scores(command):
    return lambda *words: json.loads(command("eval", *words, "--json").stdout)


@pytest.fixture
def run():
    config = small_job(checkpoint={"keep": None}, callbacks={"ema": {"_target_": "EMA", "decay": 0.8}})
    config["data"] |= {"train": part("points"), "test": part("points", count=9, seed=2)}
    config["data"]["val"] = {"near": part("points", count=10, seed=1), "far": part("points", count=7, seed=3)}
    return train(config, run_dir="run")


def test_eval_gives_the_runs_own_figures_and_changes_nothing(run, scores):
    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    logged = {name: value for name, value in run.status.metrics.items() if name.startswith(("val/", "test/"))}
    assert "val/near/ema/loss" in logged
    assert scores("run") == {"step": 18, "epoch": 3, "metrics": logged}
    assert {path: path.stat().st_mtime_ns for path in run.path.rglob("*")} == before


def test_eval_of_any_checkpoint_on_any_set(run, scores):
    weights = run.checkpoint(6)["model"]
    far = scores(run.folder.checkpoint(6), "--set", "val/far")["metrics"]
    assert {name.rpartition("/")[0] for name in far} == {"val/far", "val/far/ema"}
    assert far["val/far/loss"] == run.values("val/far/loss")[6]
    both = scores("run", "--weights", 6, "--set", "train", "--set", "test")["metrics"]
    assert both["train/loss"] == pytest.approx(loss_of(weights, points()))
    assert both["test/loss"] == pytest.approx(loss_of(weights, points(9, 2)))


def test_eval_on_a_set_that_an_override_brings(run, scores):
    metrics = scores("run", "data.test.seed=5", "--set", "test")["metrics"]
    assert metrics["test/loss"] == pytest.approx(loss_of(run.weights(), points(9, 5)))


def test_eval_of_a_checkpoint_without_its_run(run, command):
    shutil.copy(run.folder.last, "alone.pt")
    loss = run.status.metrics["test/loss"]
    shutil.rmtree(run.path)
    assert f"{loss:#.4g}" in command("eval", "alone.pt").stdout


def test_eval_refuses_bare_weights(command):
    torch.save(net().state_dict(), "w.pt")
    assert "holds bare weights" in command("eval", "w.pt", code=2).stderr


def test_eval_uses_the_runs_copy_of_a_file_that_is_gone(command, scores):
    command("init")
    Path("starter.py").write_text(Path("starter.py").read_text() + "\nprint('chatter')\n")
    run = train("starter.yaml", "train.epochs=1", run_dir="run")
    Path("starter.py").unlink()
    assert scores("run")["metrics"]["val/loss"] == run.status.metrics["val/loss"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "tset"], "it has train, val/near, val/far, test"),
        (["--weights", "7"], "these steps do: 0, 6, 12, 18"),
        (["--weights", "bset"], "final, best, last, a step, averaged, ema"),
        (["test"], "name a set with --set"),
        (["model.batch_norm=false"], "does not fit the checkpoint"),
    ],
)
def test_eval_refuses(run, command, words, message):
    assert message in command("eval", "run", *words, code=2).stderr


@pytest.mark.parametrize(("rule", "final_step"), [("best", 2), ("last", 3)])
def test_export_of_best_last_and_final(command, rule, final_step):
    run = train(scripted([1, 3, 2], final_weights=rule), run_dir="run")
    for words, step in (([], final_step), (["--weights", "best"], 2), (["--weights", "last"], 3)):
        assert f"weights of step {step} to w.pt" in command("export", "run", "w.pt", *words).stdout
        assert_same(torch.load("w.pt", weights_only=True), run.checkpoint(step)["model"])


def test_export_of_an_unfinished_run_gives_its_last_weights(command):
    run = train(small_job(), run_dir="run", at={4: "quit"}, code=75)
    assert "the last weights of step 4" in command("export", "run", "w.pt").stdout
    assert_same(torch.load("w.pt", weights_only=True), run.checkpoint(4)["model"])
    for which, message in (("final", "is interrupted"), ("best", "no best"), ("averaged", "no averaged")):
        assert message in command("export", "run", "w.pt", "--weights", which, code=2).stderr


def test_averaged_weights_are_the_average(command):
    callbacks = {"ema": {"_target_": "EMA", "decay": 0.75}}
    every_step = {"every_steps": 1, "keep": None}
    run = train(small_job(callbacks=callbacks, checkpoint=every_step, train={"steps": 3}), run_dir="run")
    expected = run.checkpoint(0)["model"]["0.weight"]
    for step in (1, 2, 3):
        expected = 0.75 * expected + 0.25 * run.checkpoint(step)["model"]["0.weight"]
    command("export", "run", "w.safetensors", "--weights", "averaged")
    model = net(batch_norm=True)
    model.load_state_dict(load_file("w.safetensors"), strict=True)
    torch.testing.assert_close(model[0].weight, expected)


def test_one_of_several_averages_must_be_named(command):
    run = train(small_job(callbacks={"ema": {"_target_": "EMA", "decay": [0.5, 0.9]}}), run_dir="run")
    assert "ema_0.5, ema_0.9" in command("export", "run", "w.pt", "--weights", "averaged", code=2).stderr
    command("export", run.folder.checkpoint(12), "w.pt", "--weights", "ema_0.9")
    assert_same(torch.load("w.pt", weights_only=True), run.checkpoint(12)["models"]["ema_0.9"])


@pytest.mark.parametrize(("file", "load"), [("w.pt", torch.load), ("w.safetensors", load_file)])
def test_tied_weights_load_strictly(command, file, load):
    run = train(small_job(model=own("Tied")), run_dir="run")
    command("export", "run", file)
    model = Tied()
    model.load_state_dict(load(file), strict=True)
    assert model.first.weight is model.last.weight
    assert_same(model.state_dict(), run.weights())


def test_what_safetensors_cannot_hold_is_named(command):
    train(small_job(model=own("WithNotes", in_features=4, out_features=3)), run_dir="run")
    assert "_extra_state is not a dense tensor" in command("export", "run", "w.safetensors", code=2).stderr
    command("export", "run", "w.pt")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "w.onnx"], "must end in .csv"),
        (["run", "h.csv", "--weights", "best"], "--weights goes with"),
        (["run", "run/model.pt", "--weights", "best"], "one of a run's own files"),
        (["run", "run/checkpoints/last.pt"], "one of a run's own files"),
        (["run", "run/epochs.csv"], "one of a run's own files"),
        (["run", "nowhere/w.pt"], "cannot write nowhere/w.pt"),
        (["run/checkpoints/last.pt", "w.pt", "--weights", "best"], "is one already"),
        (["run/config.yaml", "w.pt"], "not a checkpoint"),
        (["nothing", "w.pt"], "does not exist"),
    ],
)
def test_export_refuses_and_writes_nothing(command, words, message):
    train(small_job(train={"steps": 2}), run_dir="run")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert message in command("export", *words, code=2).stderr
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_cross_validation_is_scored_fold_by_fold(command, scores):
    config = small_job(folds=2, train={"epochs": 1})
    config["data"] |= {"train": part("points"), "val": None}
    train(config, run_dir="run")
    for words in (["eval", "run"], ["export", "run", "w.pt"], ["export", "run", "h.csv"]):
        assert "run/fold-1" in command(*words, code=2).stderr
    mean = sum(scores(f"run/fold-{fold}")["metrics"]["val/loss"] for fold in (1, 2)) / 2
    assert f"mean/val/loss {mean:#.4g}" in command("ls", ".").stdout
    status = json.loads(command("status", "run/fold-2", "--json").stdout)
    assert scores("run/fold-2")["metrics"]["val/loss"] == status["metrics"]["val/loss"]


def test_eval_may_take_longer_than_a_launch_of_the_run_may(run, scores):
    assert scores("run", "quit_after_minutes=1e-9") == scores("run")
