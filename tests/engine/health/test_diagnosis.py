"""Each planted NaN is traced to its place and its samples, and its batch can be run again."""

from unittest import mock

import pytest
import torch

from tests.engine.jobs import FAULTS, fault, fragile, planted, scaled, weighted
from tests.support.training import assert_identical, small_job, train, write_config
from tui_trainer.cli.rerun import rerun_command
from tui_trainer.engine.health.diagnosis import Diagnoser
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Diagnosed

MARKED = fault("points", marked=[9, 11])
BAD_TERM = weighted() | {
    "terms": {"fit": {"_target_": "CrossEntropyLoss"}, "odd": fault("bad_loss", _partial_=True)}
}


def with_masks(train, model):
    config = planted(train, model, step=fault("example_step"))
    config["data"]["collate"] = fault("collate_examples")
    return config


PLANTED = {
    "sample": (planted(fault("points", nan=[9, 11])), "input", "batch[0]"),
    "forward": (planted(MARKED, fault("Net", fault="forward")), "module", "gate"),
    "in place": (planted(MARKED, fault("Net", fault="in place")), "module", "gate"),
    "between layers": (planted(MARKED, fault("Net", fault="glue")), "module", ""),
    "loss": (planted(MARKED, loss=fault("bad_loss")), "loss", "loss"),
    "loss term": (planted(MARKED, loss=BAD_TERM), "loss", "odd"),
    "backward only": (planted(MARKED, fault("Net", fault="backward")), "gradient", "gate.gain"),
    "beside a mask": (with_masks(MARKED, fault("Net", fault="forward")), "module", "gate"),
    "sample beside a mask": (with_masks(fault("points", nan=[9, 11]), fault("Net")), "input", "batch.inputs"),
}


@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_nan_is_named_with_its_samples_and_again_from_the_saved_batch(case, capsys):
    config, place, name = PLANTED[case]
    run = train(config)
    (found,) = run.events(Diagnosed)
    assert (found.step, found.place, found.name, found.samples) == (3, place, name, [9, 11])
    assert "for samples 9, 11" in found.text and found.text in run.log
    assert run.status.diagnosis == found

    assert rerun_command(run.path / found.file, []) == 1
    assert capsys.readouterr().err.removeprefix("error: ").strip() in found.text


def test_samples_are_those_of_the_users_data_set_despite_shuffling_and_a_split():
    bad = [3, 14, 20, 31]
    config = planted(fault("points", count=40, marked=bad), fault("Net", fault="backward"))
    run = train(config, "data.shuffle=true", "data.val=0.2", "train.epochs=3")
    named = {sample for found in run.events(Diagnosed) for sample in found.samples}
    assert len(named) >= 2 and named <= set(bad)


def test_a_set_that_yields_batches_gets_rows_named():
    config = planted(fault("batches", marked=[9]), fault("Net", fault="forward"))
    (found,) = train(config, "data.batch_size=null").events(Diagnosed)
    assert found.samples == [] and "for batch row 1;" in found.text


def test_weights_that_an_update_ruined_are_named():
    (found,) = train(fragile([2], 0), code=3).events(Diagnosed)
    assert (found.step, found.place, found.name) == (3, "weights", "4.weight")


def test_a_gradient_whose_norm_overflows_is_named():
    (found,) = train(scaled({3: 1e25}), "train.steps=4").events(Diagnosed)
    assert found.place == "gradient" and "the gradient's norm" in found.text


def test_only_the_first_non_finite_step_of_a_streak_is_diagnosed():
    run = train(scaled({2: 1e6, 3: "nan", 4: "nan", 7: "inf"}, nan={"max_grad_norm": 1000}))
    assert [found.step for found in run.events(Diagnosed)] == [3, 7]


def test_a_healthy_run_is_never_examined():
    with mock.patch.object(Diagnoser, "examine") as examine:
        run = train(small_job())
    assert not examine.called and not (run.path / "nan").exists()


def test_saved_batches_are_bounded_and_a_flood_of_nans_gets_a_short_diagnosis():
    run = train(scaled(dict.fromkeys(range(2, 25, 2), "nan")), "train.epochs=4")
    files = sorted((run.path / "nan").iterdir())
    assert [file.name for file in files] == [f"batch-{step:08d}.pt" for step in (20, 22, 24)]
    assert ["model" in torch.load(file, weights_only=True) for file in files] == [True, False, False]
    assert not (train(scaled({2: "nan"}), "nan.keep_batches=0").path / "nan").exists()


@pytest.mark.parametrize("data", [("points", 4), ("batches", "null")])
def test_diagnosing_changes_no_result(data):
    name, batch_size = data
    config = planted(fault(name, marked=[9]), fault("Restless")) | {"train": {"epochs": 3}}
    runs = [train(config, f"data.batch_size={batch_size}", f"nan.diagnose={on}") for on in ("true", "false")]
    assert [len(run.events(Diagnosed)) for run in runs] == [3, 0]
    assert_identical(*runs)


def test_a_rerun_has_the_weights_of_that_step(capsys):
    run = train(fragile([2], 0), code=3)
    assert rerun_command(run.path / run.status.diagnosis.file, []) == 1
    assert "4.weight" in capsys.readouterr().err


def test_a_rerun_shows_that_a_fix_works_even_if_it_changes_the_model(capsys):
    run = train(PLANTED["backward only"][0])
    assert rerun_command(run.path / run.status.diagnosis.file, ["model.fault=null"]) == 0
    assert "still fit the model\nthe loss and all gradients are finite" in capsys.readouterr().out


def test_a_rerun_refuses_other_files(tmp_path):
    run = train(PLANTED["sample"][0])
    moved = (run.path / run.status.diagnosis.file).rename(tmp_path / "moved.pt")
    for file, words in [
        (run.folder.last, "not a saved batch"),
        (FAULTS, "damaged"),
        (tmp_path / "none.pt", "cannot read"),
        (moved, "give the config"),
    ]:
        with pytest.raises(Refusal, match=words):
            rerun_command(file, [])


@pytest.mark.slow
def test_the_finding_reaches_the_console_status_and_check(cli):
    config = write_config(PLANTED["forward"][0])
    words = "first appears in the output of gate (BadForward), for samples 9, 11"
    assert words in cli.run(config, "--run-dir", "run").stderr
    assert words in cli.run("status", "run").stdout
    assert words in cli.run("check", config, "--batch", "run/nan/batch-00000003.pt", code=1).stderr
