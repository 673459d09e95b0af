"""Whole sweeps, by the real command."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.launch.groups.sweep.tools import (
    PARTS,
    SWEEP,
    launches,
    rows,
    states,
    trial,
    trials,
    wait_until_training,
    write_job,
)
from tests.support.process import wait_for_status
from tests.support.training import Trained, assert_identical, train

pytestmark = pytest.mark.slow

WITHOUT_OPTUNA = "import sys; sys.modules['optuna'] = None; from tui_trainer.cli.main import main; main()"


def test_a_grid_is_ranked_by_its_seeds_mean_and_can_be_extended(cli):
    write_job(seed=5, monitor="val/accuracy", metrics=["accuracy"], step=None)
    grid = (*SWEEP, "seed=1,2", "data.val=0.27", "data.workers=1", "--parallel", 2)
    printed = cli.run(*grid, "optimizer.lr=0,0.1", program=[sys.executable, "-c", WITHOUT_OPTUNA]).stdout
    assert all(f"trial {number}/4 finished" in printed for number in (1, 2, 3, 4))
    assert " 1. val/accuracy" in printed
    cli.run(*grid, "optimizer.lr=0.01,0,0.1")
    assert launches() == [1] * 6

    scores = {}
    for row in rows("sweep/trials.csv"):
        number, setting = int(row["trial"]), (f"optimizer.lr={row['optimizer.lr']}", f"seed={row['seed']}")
        alone = train("job.yaml", *setting, "data.val=0.27", "data.split_seed=5")
        assert_identical(trial(number), alone)
        assert (row["state"], row["step"]) == ("finished", str(alone.status.step))
        assert float(row["best"]) == max(alone.values("val/accuracy").values())
        scores.setdefault(row["optimizer.lr"], {})[number] = float(row["best"])
    assert_identical(trial(6), train(trial(6).folder.config, run_dir="again"))

    ranked = sorted(scores, key=lambda lr: -np.mean([*scores[lr].values()]))
    for lr, row in zip(ranked, rows("sweep/ranking.csv"), strict=True):
        values = [*scores[lr].values()]
        assert (row["optimizer.lr"], row["runs"]) == (lr, "2")
        assert [float(row["mean"]), float(row["std"])] == pytest.approx(
            [np.mean(values), np.std(values, ddof=1)]
        )
    best = max(scores[ranked[0]], key=scores[ranked[0]].get)
    assert Path("sweep/best").resolve() == trial(best).path
    told = json.loads(cli.run("status", "sweep", "--json").stdout)["sweep"]
    assert (told["goal"], told["ranking"][0]["trials"][0]) == ({"name": "val/accuracy", "mode": "max"}, best)
    assert "6 trials: 6 finished" in cli.run("status", "sweep").stdout
    assert "val/accuracy" in cli.run("ls", "sweep").stdout


def test_with_folds_a_trials_score_is_their_mean_and_the_first_fold_is_pruned(cli):
    write_job(folds=2, train={"epochs": 10})
    cli.run(*SWEEP, "~data.val", "optimizer.lr=0.03,0.02,0", "--prune")
    assert states() == ["finished", "finished", "pruned"]
    for one in trials()[:2]:
        folds = [Trained(fold.path).status.metrics["val/loss"] for fold in one.folder.members()]
        assert (len(folds), one.score) == (2, pytest.approx(np.mean(folds)))


def test_each_fault_is_recorded_and_the_rest_go_on(cli):
    write_job()
    faults = "step.fault=raise,memory,nan,kill,exit,null"
    cli.run(*SWEEP, faults, "step.token=${env:TOKEN}", env=os.environ | {"TOKEN": "open-sesame"})
    assert states() == ["failed", "failed", "diverged", "failed", "failed", "finished"]
    causes = ["broken with ${env:TOKEN}", "out of memory", "", "killed by SIGKILL", "exited with code 0", ""]
    for row, cause in zip(rows("sweep/trials.csv"), causes, strict=True):
        assert row["cause"] and cause in row["cause"]
    assert [row["step.fault"] for row in rows("sweep/ranking.csv")] == ["null"]
    assert not [
        file for file in Path("sweep").rglob("*") if file.is_file() and b"sesame" in file.read_bytes()
    ]


def test_when_all_fail_alike_it_stops_early_and_goes_on_once_that_is_mended(cli):
    write_job()
    words = (*SWEEP, "step.fault=raise", "train.epochs=range(1,9)")
    assert (
        "4 trials failed alike, so the rest were not started: RuntimeError" in cli.run(*words, code=1).stderr
    )
    assert states() == ["failed"] * 3 + ["waiting"] * 4 + ["failed"]
    Path("mended").touch()
    cli.run(*words)
    assert states() == ["finished"] * 8


def test_failures_that_one_choice_causes_do_not_stop_it(cli):
    write_job(model={"_target_": f"{PARTS}:fussy"})
    cli.run(*SWEEP, "model.width=-1,3", "optimizer.lr=0.1,0.2,0.3,0.4")
    assert states() == ["failed"] * 4 + ["finished"] * 4
    assert "model" in trials()[0].cause
    assert rows("sweep/trials.csv")[0]["model.width"] == "-1"


def test_an_unknown_argument_is_refused_before_there_is_a_folder(cli):
    write_job()
    assert "did you mean" in cli.run(*SWEEP, "model.dropot=0,0.1", "--detach", code=2).stderr
    assert not Path("sweep").exists()


def test_a_search_that_is_extended_equals_one_that_was_long_from_the_start(cli):
    write_job(train={"epochs": 10})
    words = ("sweep", "job.yaml", "optimizer.lr=log(1e-5,1e-1)", "model.dropout=0,0.3", "--prune")
    cli.run(*words, "--trials", 13, "--run-dir", "whole")
    for total in (5, 13):
        cli.run(*words, "--trials", total, "--run-dir", "sweep")
    assert rows("sweep/trials.csv") == rows("whole/trials.csv")
    assert launches() == [1] * 13
    assert len({one.values["optimizer.lr"] for one in trials()}) == 13
    assert {(one.state, one.step) for one in trials()} - {("pruned", 12), ("pruned", 24)} == {
        ("pruned", 6),
        ("finished", 60),
    }
    # At a tenth of the run, those go on that are in the best third of all before them.
    firsts = [trial(one.number).values("val/loss")[6] for one in trials()]
    behind = [index >= 2 and first > np.percentile(firsts[:index], 33) for index, first in enumerate(firsts)]
    assert [one.step == 6 for one in trials()] == behind


def test_ctl_steers_a_detached_sweep(cli):
    write_job(train={"epochs": 10_000})
    cli.run(*SWEEP, "step.gate=never", "optimizer.lr=0.1,0.2,0.3,0.4,0.5", "--detach")
    cli.adopt(wait_for_status("sweep", lambda status: status.pid).pid)
    wait_until_training(1)
    cli.run("ctl", "sweep", "drop", 2)
    cli.run("ctl", "sweep", "drop", 1)
    wait_until_training(3)
    assert "is over" in cli.run("ctl", "sweep", "drop", 1, code=1).stderr
    assert "no trial 9" in cli.run("ctl", "sweep", "drop", 9, code=1).stderr
    assert "send this to a trial" in cli.run("ctl", "sweep", "lr", "2x", code=1).stderr
    assert "only a sweep" in cli.run("ctl", "sweep/trial-003", "drop", 1, code=1).stderr
    for action, state in (("pause", "paused"), ("continue", "running")):
        cli.run("ctl", "sweep", action)
        wait_for_status("sweep/trial-003", lambda status, state=state: status.state == state)
    cli.run("ctl", "sweep/trial-003", "stop")
    wait_until_training(4)
    cli.run("ctl", "sweep", "stop")
    table = [row["state"] for row in rows("sweep/trials.csv")]
    assert table == ["dropped", "dropped", "finished", "interrupted", "waiting"]
    status = Trained("sweep").status
    assert (status.state, status.ended_by, status.exit_code) == ("finished", "stop", 0)
