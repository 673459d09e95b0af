import csv
import json
import os
import signal
import statistics
from pathlib import Path

import psutil
import pytest
import torch

from tests.faults.job import TRAPPED, wait_until_gone
from tests.support.parts import net
from tests.support.process import wait_for_status
from tests.support.training import Trained, assert_identical, part, small_job, train, write_config
from tui_trainer.cli.main import run_command
from tui_trainer.errors import Refusal
from tui_trainer.launch.summary import summary


def folded(**keys):
    """Three folds of two epochs of four steps."""
    data = {"train": part("Augmented", count=24), "batch_size": 4}
    return small_job(data=data, folds=3, train={"epochs": 2}, checkpoint={"keep": None}) | keys


def folds_of(run):
    return [Trained(fold.path) for fold in run.folder.members()]


def assert_same_folds(one, other):
    for fold, twin in zip(folds_of(one), folds_of(other), strict=True):
        assert_identical(fold, twin)
    assert one.folder.table("fold").read_text() == other.folder.table("fold").read_text()


def test_folds_share_their_initial_weights_and_validate_each_sample_once():
    seen = {}

    def step(model, batch, context):
        seen.setdefault((context.run_dir.name, context.split), set()).update(batch[2].tolist())
        return context.loss(model(batch[0]), batch[1])

    data = torch.utils.data.TensorDataset(torch.randn(23, 4), torch.arange(23) % 3, torch.arange(23))
    run = train(folded(data={"train": data, "batch_size": 4}, step=step, metrics=[]))
    for fold in folds_of(run):
        held_out, name = seen[fold.path.name, "val"], fold.path.name
        assert seen[name, "train"] == set(range(23)) - held_out
        start = fold.checkpoint(0)["model"]
        torch.testing.assert_close(start, folds_of(run)[0].checkpoint(0)["model"], rtol=0, atol=0)
    assert sorted(n for (_, split), numbers in seen.items() if split == "val" for n in numbers) == [
        *range(23)
    ]


def test_a_chosen_fold_is_the_same_as_among_all_and_more_can_be_added():
    whole = train(folded(), run_dir="whole")
    (third,) = folds_of(train(folded(), "folds.only=[3]", run_dir="some"))
    assert_identical(third, folds_of(whole)[2])
    assert_same_folds(train(folded(), run_dir="some"), whole)


def test_the_report_is_of_each_folds_final_weights():
    run = train(folded(final_weights="best", monitor={"name": "val/loss", "mode": "max"}))
    losses = [max(fold.values("val/loss").values()) for fold in folds_of(run)]
    assert run.status.metrics["mean/val/loss"] == pytest.approx(statistics.mean(losses))
    assert run.status.metrics["std/val/loss"] == pytest.approx(statistics.stdev(losses))
    rows = list(csv.DictReader(run.folder.table("fold").read_text().splitlines()))
    assert [row["fold"] for row in rows] == ["1", "2", "3", "mean", "std"]
    assert [float(row["val/loss"]) for row in rows[:3]] == losses


def table_of(run):
    return {row["fold"]: row for row in csv.DictReader(run.folder.table("fold").read_text().splitlines())}


@pytest.mark.parametrize(("damaged", "share_left"), [(1, 0), (2, 0), (2, 0.5)])
def test_a_fold_that_lost_its_scores_is_named_and_the_others_keep_theirs(damaged, share_left, capsys):
    whole = table_of(train(folded(), run_dir="whole"))
    journal = folds_of(train(folded(), "folds.only=[1, 2]", run_dir="run"))[damaged - 1].folder.journal
    os.truncate(journal, int(journal.stat().st_size * share_left))
    run = train(folded(), run_dir="run")

    table, intact = table_of(run), sorted({"1", "2", "3"} - {str(damaged)})
    assert [table[fold] for fold in intact] == [whole[fold] for fold in intact]
    assert table[str(damaged)] == {"fold": str(damaged), "val/loss": "", "val/accuracy": ""}
    mean = statistics.mean(float(whole[fold]["val/loss"]) for fold in intact)
    assert run.status.metrics["mean/val/loss"] == float(table["mean"]["val/loss"]) == pytest.approx(mean)
    run_command(["status", "run"])
    for words in (summary(run.folder, run.status), run.log, capsys.readouterr().out):
        assert f"fold {damaged} has no val/loss, val/accuracy" in words


def test_a_metric_that_only_some_folds_have_is_reported_for_those():
    train(folded(), "folds.only=[1]", run_dir="run")
    run = train(folded(metrics=[]), run_dir="run")
    table = table_of(run)
    assert [bool(row["val/accuracy"]) for row in table.values()] == [True, False, False, True, False]
    assert all(row["val/loss"] for row in table.values())
    assert "fold 2 has no val/accuracy; fold 3 has no val/accuracy" in summary(run.folder, run.status)


def test_it_continues_mid_fold_and_then_has_nothing_left_to_do():
    train(folded(), "folds.only=[1]", run_dir="run")
    left = train(folded(), run_dir="run", at={3: "quit"}, code=75)
    assert (left.status.state, left.status.fold, left.status.step) == ("interrupted", 2, 3)
    assert_same_folds(train(folded(), run_dir="run"), train(folded()))
    assert train(folded()).ending is None


def test_a_raised_limit_continues_every_fold_and_another_model_is_refused():
    train(folded(), "train.epochs=1", run_dir="run")
    with pytest.raises(Refusal, match=r"model\.dropout"):
        train(folded(), "model.dropout=0.5", run_dir="run")
    assert_same_folds(train(folded(), run_dir="run"), train(folded()))


def test_shuffled_labels_score_at_chance():
    config = folded(
        data={"train": part("shuffled_digits", count=500), "batch_size": 100},
        model={"_target_": "MLP", "inputs": 64, "hidden": [256], "outputs": 10},
        optimizer={"_target_": "Adam", "lr": 0.02},
        train={"epochs": 120},
        evaluation={"every_epochs": 120},
        checkpoint={"every_epochs": None},
        folds=5,
    )
    run = train(config)
    assert all(fold.status.metrics["train/accuracy"] > 0.9 for fold in folds_of(run))  # a leak would show
    assert run.status.metrics["mean/val/accuracy"] == pytest.approx(0.1, abs=0.04)  # three standard errors


def test_what_cannot_be_folded_is_refused_and_leaves_no_folder(tmp_path):
    assert "each fold builds its own" in train(folded(model=net()), code=2).ending.reason
    assert "too few for 30 folds" in train(folded(folds=30), code=2).ending.reason
    assert not (tmp_path / "runs").exists()


def test_a_fault_names_its_fold():
    run = train(folded(), "model.dropout=7", code=None)
    assert run.status.state == "failed"
    assert run.status.reason.startswith("fold 1: ")


def test_status_and_ctl_work_on_the_whole(cli):
    process = cli.start(
        write_config(folded()), "train.epochs=100000", "checkpoint.keep=1", "--run-dir", "run"
    )
    wait_for_status("run", lambda status: status.step > 0)
    cli.run("ctl", "run/fold-1", "stop")
    wait_for_status("run", lambda status: status.fold == 2 and status.step > 0)
    assert "to 0.005" in cli.run("ctl", "run", "lr", "0.5x").stdout
    cli.run("ctl", "run", "pause")
    status = json.loads(cli.run("status", "run", "--json").stdout)
    assert (status["state"], status["fold"], status["lr"], status["pid"]) == ("paused", 2, 0.005, process.pid)
    cli.run("ctl", "run", "stop")
    output = process.communicate()[0]
    assert process.returncode == 0
    assert "stopped by ctl after 1 of 3 folds" in output and "val/accuracy" in output
    assert "name one of its folds" in cli.run("replay", "run", "--run-dir", "again", code=2).stderr


@pytest.mark.slow
def test_detached_signalled_and_killed_it_ends_as_an_unbroken_run_does(cli):
    config = write_config(folded(step=f"{TRAPPED}:step", train={"epochs": 15}))
    Path("slowly").touch()

    def trains_in(fold):
        status = wait_for_status("run", lambda now: (now.state, now.fold) == ("running", fold) and now.step)
        cli.adopt(status.pid)
        return psutil.Process(status.pid)

    cli.run(config, "--run-dir", "run", "--detach", "--headless")
    process = trains_in(1)
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGUSR1)
    wait_for_status("run", lambda status: status.answers)
    process.terminate()
    wait_until_gone(process)
    run = Trained("run")
    assert (run.status.state, run.status.exit_code) == ("interrupted", 143)
    assert [(command, ok) for command, ok, _ in run.answers()] == [("save", True), ("quit", True)]
    assert folds_of(run)[-1].checkpoint()["step"] == run.status.step

    cli.start(config, "--run-dir", "run")
    (process := trains_in(2)).kill()
    wait_until_gone(process)
    assert run.status.state == "lost"
    Path("slowly").unlink()
    assert_same_folds(train(config, run_dir="run"), train(config))
