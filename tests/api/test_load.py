import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.cli.parts import own
from tests.cli.predicted import form, points
from tests.support.training import Trained, part, small_job, train
from tui_trainer import Refusal, load

INPUTS, LABELS = points()  # the small job's validation set


def trained(**keys):
    return train(small_job(train={"epochs": 2}, **keys), run_dir="run")


def assert_scores_as_in(run, model):
    assert not any(layer.training for layer in model.modules())
    loss = functional.cross_entropy(model(INPUTS.to(next(model.parameters()).dtype)), LABELS).item()
    assert loss == pytest.approx(run.status.metrics["val/loss"], rel=1e-6)


def assert_holds(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


def test_each_kind_of_weights():
    run = trained(callbacks={"ema": {"_target_": "EMA", "decay": 0.8}})
    assert_scores_as_in(run, load("run"))
    assert_holds(load(run.path), run.weights())
    assert_holds(load("run", weights=6), run.checkpoint(6)["model"])
    assert_holds(load("run", weights="averaged"), run.checkpoint()["models"]["ema"])
    assert_holds(load(shutil.copy(run.folder.checkpoint(6), "alone.pt")), run.checkpoint(6)["model"])
    assert load("run", "model.dropout=0.7")[3].p == 0.7


@pytest.mark.parametrize(
    "keys",
    [
        {"model": form("Projected")},
        {"model": {"_target_": "LazyLinear", "out_features": 3}},
        {"model": form("Projected", shift={"_ref_": "vars.shift"}), "vars": {"shift": 0.5}},
        {"precision": "fp64"},
        {"model": own("Tied")},
    ],
    ids=["random buffer", "lazy", "var", "fp64", "tied"],
)
def test_it_needs_no_data(keys):
    torch.save(points(20, 0), "points.pt")
    variables = {"points": form("from_file", path="points.pt")} | keys.get("vars", {})
    data = {"train": {"_ref_": "vars.points"}, "val": part("points", count=10, seed=1), "batch_size": 4}
    run = trained(**keys | {"vars": variables, "data": data})
    Path("points.pt").unlink()
    assert_scores_as_in(run, model := load("run"))
    assert not hasattr(model, "first") or model.first.weight is model.last.weight


@pytest.mark.parametrize(
    "keys",
    [
        {"model": form("Projected", shift={"_ref_": "data.val.tensors.0.ndim"})},
        {"model": form("Projected", shift={"_ref_": "run.total_steps"})},
        {
            "model": form("Projected", shift={"_ref_": "vars.second"}),
            "vars": {name: {"_target_": "torch.randn", "_args_": [4]} for name in ("first", "second")},
        },
        {"callbacks": {"pruning": form("Pruning")}, "deterministic": True, "speed": {"threads": 2}},
    ],
    ids=["data", "length", "random var", "pruned by a callback"],
)
def test_it_builds_what_the_model_needs_and_leaves_the_process_and_the_run_alone(keys):
    def state():
        files = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return files, generators, torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()

    run, before = trained(**keys), state()
    model = load("run")
    assert state() == before
    assert_scores_as_in(run, model)


def test_a_released_run_in_another_place():
    old = Trained(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", "moved", symlinks=True))
    before = set(old.path.rglob("*"))
    assert_holds(load("moved"), old.checkpoint()["model"])
    assert set(old.path.rglob("*")) == before


def test_a_run_of_other_devices_comes_to_the_cpu():
    run = trained()
    text = run.folder.config.read_text().replace(
        "device: cpu", "device: cuda\ndevices: [6, 7]\ncompile: true"
    )
    run.folder.config.write_text(text)
    assert_scores_as_in(run, load("run"))


@pytest.mark.slow
def test_a_compiled_run_gives_the_bare_model():
    run = trained(compile=True)
    assert type(load("run")) is torch.nn.Sequential
    assert_scores_as_in(run, load("run"))


def test_it_warns_of_edited_code():
    Path("nets.py").write_text("import torch\ndef net(): return torch.nn.Linear(4, 3)\n")
    trained(model="nets.py:net")
    Path("nets.py").write_text(Path("nets.py").read_text() + "# edited\n")
    with pytest.warns(UserWarning, match="nets.py changed"):
        load("run")


def test_what_it_refuses():
    run = trained(folds=2, data={"train": part("points"), "batch_size": 11})
    assert_holds(load("run/fold-2"), Trained("run/fold-2").weights())
    torch.save(load("run/fold-1").state_dict(), "bare.pt")
    for arguments, message in [
        ([run.path], "name one of its folds"),
        (["nothing"], "does not exist"),
        (["bare.pt"], "holds bare weights"),
        (["run/fold-1", "model.batch_norm=false"], "does not fit the final weights"),
        (["run/fold-1", "best"], "KEY=VALUE"),
    ]:
        with pytest.raises(Refusal, match=message):
            load(*arguments)
