"""`checkpoint.trainable_only` leaves out only what building the model brings back."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.training import Trained, assert_identical, small_job, train
from tui_trainer import Refusal, load
from tui_trainer.cli.main import run_command
from tui_trainer.engine.compute.frozen import fingerprints
from tui_trainer.launch.pretrained import pretrained
from tui_trainer.nested import named_tensors

BASE, WHOLE = {"0.weight", "0.bias"}, "checkpoint.trainable_only=false"


def own(name, **arguments):
    return {"_target_": f"{Path(__file__).with_name('frozen_parts.py')}:{name}", **arguments}


@pytest.fixture
def job(tmp_path):
    torch.save(nn.Linear(4, 8).state_dict(), base := tmp_path / "base.pt")
    return small_job(
        model=own("on_a_base", path=str(base)), checkpoint={"trainable_only": True, "keep": None}
    )


def left_out(weights):
    return {f"{layer}.{kind}" for layer in "023" for kind in ("weight", "bias")} - weights.keys()


def assert_same_run(run, whole):
    torch.testing.assert_close(load(run.path).state_dict(), whole.weights(), rtol=0, atol=0)
    assert run.history() == whole.history()


def test_files_leave_out_the_frozen_and_all_that_builds_the_model_has_it(job, capsys):
    whole = train(job, WHOLE, run_dir="whole")
    train(job, run_dir="run", at={8: "quit"}, code=75)
    run = train(job, run_dir="run")
    assert_same_run(run, whole)
    assert (run.checkpoint()["format"], whole.checkpoint()["format"]) == (2, 1)
    assert run_command(["export", "run", "out.pt"]) == 0
    assert "left out 2 frozen parameters" in capsys.readouterr().err
    for weights in (run.checkpoint()["model"], run.weights(), torch.load("out.pt")):
        assert left_out(weights) == BASE
    torch.testing.assert_close(pretrained("run").state_dict(), whole.weights(), rtol=0, atol=0)
    assert run_command(["eval", "run", "--json"]) == 0
    assert str(run.values("val/loss")[18])[:8] in capsys.readouterr().out
    warm = {"warm": {"_target_": "WarmStart", "path": str(run.path)}}
    started = train(job | {"callbacks": warm}, WHOLE, run_dir="warm", at={1: "quit"}, code=75)
    torch.testing.assert_close(started.checkpoint(0)["model"], whole.weights(), rtol=0, atol=0)


def test_another_base_is_refused_and_nothing_is_lost(job):
    train(job, run_dir="run", at={8: "quit"}, code=75)
    base = torch.load("base.pt")
    changed = base["weight"].clone()
    changed[3, 1] = changed[3, 1].nextafter(torch.tensor(9.0))
    torch.save(base | {"weight": changed}, "base.pt")
    assert "left out the frozen 0.weight, and this model" in train(job, run_dir="run", code=2).ending.reason
    with pytest.raises(Refusal, match=r"frozen 0\.weight"):
        load("run")
    torch.save(base, "base.pt")
    assert_identical(train(job, WHOLE, run_dir="run"), train(job, WHOLE, run_dir="whole"))


@pytest.mark.parametrize(
    ("keys", "at_the_end"),
    [
        ({"callbacks": {"it": own("At", step=8, what="release")}}, set()),
        ({"callbacks": {"it": own("At", step=8, what="freeze", layer=2)}}, BASE),
        ({"groups": {"late": {"match": "2.*", "frozen_until_epoch": 2}}}, BASE),
        ({"callbacks": {"ema": {"_target_": "EMA", "decay": 0.5, "final": True}}}, BASE),
        (
            {"callbacks": {"it": {"_target_": "Initialise", "rules": [{"ndim": 2, "init": "eye_"}]}}},
            {"0.bias"},
        ),
    ],
    ids=["released", "frozen late", "frozen at first", "averaged", "set in a fresh run only"],
)
def test_resume_and_rewind_are_exact_whatever_happens_to_the_frozen(job, keys, at_the_end):
    whole = train(job | keys, WHOLE, run_dir="whole")
    train(job | keys, run_dir="run", at={10: "rewind 6", 13: "quit"}, code=75)
    run = train(job | keys, run_dir="run", at={15: "rewind 6"})
    assert [ok for command, ok, _ in run.answers() if command == "rewind 6"] == [True, True]
    assert left_out(run.weights()) == at_the_end
    assert_same_run(run, whole)


def test_an_average_leaves_them_out_too(job):
    config = job | {"callbacks": {"ema": "EMA"}}
    run, whole = train(config, run_dir="run"), train(config, WHOLE, run_dir="whole")
    assert not [path for path, _ in named_tensors(run.checkpoint()) if "0.weight" in path]
    averaged = load("run", weights="averaged").state_dict()
    torch.testing.assert_close(averaged, whole.checkpoint()["models"]["ema"], rtol=0, atol=0)


def test_what_changes_while_frozen_is_saved_from_then_on(job):
    config = job | {"callbacks": {"it": own("At", step=8, what="halve")}}
    train(config, run_dir="run", at={10: "rewind 6", 13: "quit"}, code=75)
    assert left_out(Trained("run").checkpoint()["model"]) == {"0.bias"}
    _, ok, words = Trained("run").answers()[0]
    assert not ok
    assert "nothing may have changed them" in words
    assert_same_run(train(config, run_dir="run"), train(config, WHOLE, run_dir="whole"))


def test_a_fingerprint_tells_order_shape_and_type_but_not_the_layout():
    values = torch.arange(3 << 19, dtype=torch.float32).reshape(3, -1)  # more than one block
    others = [values, values.flip(0), -values, values.reshape(-1, 3), values.view(torch.int32)]
    assert len(set(fingerprints(dict(enumerate(others))).values())) == len(others)
    assert fingerprints({"w": values.T.contiguous().T}) == fingerprints({"w": values})
