"""Metrics, `monitor` and `drop_last` on a run that is named."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support.parts import net, points
from tests.support.training import Trained, assert_identical, part, small_job, train
from tui_trainer.run.events import Checkpoints

PLATEAU = {"_target_": "ReduceLROnPlateau", "patience": 1, "factor": 0.5}


class Scores:
    """Could log any name, so a wrong monitor shows only at the first evaluation."""

    def __init__(self, **scores):
        self.scores = scores

    def after_batch(self, run, batch, result, context):
        return {name: float(scores[run.step]) for name, scores in self.scores.items()}


class Count:
    def reset(self):
        self.seen = 0

    def update(self, output, target):
        self.seen += len(target)

    def compute(self):
        return self.seen


def here(name, **arguments):
    return {"_target_": f"{__file__}:{name}", **arguments}


def scored(a, b=None, **keys):
    """One step an epoch. `val/a` and `val/b` follow the lists, which begin at step 0."""
    config = small_job(callbacks={"scores": here("Scores", a=a, b=b or a)}, checkpoint={"keep": 1})
    config["data"]["batch_size"] = 22
    return config | {"monitor": {"name": "val/a", "mode": "max"}, "train": {"epochs": len(a) - 1}} | keys


def column(run, name):
    rows = csv.DictReader(run.folder.epochs.read_text().splitlines())
    return [float(row[name]) if row[name] else None for row in rows]


def best_file_step(run):
    return torch.load(run.folder.best, weights_only=True)["step"] if run.folder.best.exists() else None


def assert_same_weights(one, other):
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=0)


def test_a_metric_that_joins_in_mid_epoch_gives_no_figure_for_the_whole_epoch():
    metrics = [here("Count"), "accuracy", "loss_stats"]
    whole = train(small_job(metrics=metrics), run_dir="whole")
    train(small_job(), run_dir="run", at={8: "quit"}, code=75)
    train(small_job(metrics=metrics), run_dir="run", at={10: "quit"}, code=75)
    run = train(None, resume="run")
    assert_same_weights(run, whole)
    assert column(run, "train/accuracy") == column(whole, "train/accuracy")
    assert column(run, "train/loss_stats/max") == [None, None, column(whole, "train/loss_stats/max")[2]]
    assert list(run.values("train/loss_stats/max")) == list(range(9, 19))
    assert run.values("val/count") == {12: 10, 18: 10}
    assert "afresh" not in run.log


def test_a_metric_with_other_arguments_is_a_new_one_and_so_is_its_best():
    def job(k):
        return small_job(metrics=[{"_target_": "top_k", "k": k, "name": "hits"}], monitor="val/hits")

    whole = train(job(1), run_dir="whole")
    assert train(job(3), run_dir="run", at={8: "quit"}, code=75).status.best.value == 1
    run = train(job(1), run_dir="run")
    assert column(run, "train/hits") == [1, None, column(whole, "train/hits")[2]]
    assert run.status.best.value == max(column(whole, "val/hits")[1:]) < 1


def test_a_metric_can_be_taken_away_unless_it_is_the_monitor():
    train(small_job(monitor="val/accuracy"), run_dir="run", at={8: "quit"}, code=75)
    assert "nothing logs val/accuracy" in train(None, "metrics=[]", resume="run", code=2).ending.reason
    run = train(None, "metrics=[]", "monitor=null", resume="run")
    assert list(run.values("val/accuracy")) == [6]


def test_a_late_training_metric_is_monitored_from_its_first_whole_epoch():
    train(small_job(metrics=[]), run_dir="run", at={8: "quit"}, code=75)
    run = train(small_job(monitor="train/accuracy", stop={"patience": 1}), run_dir="run")
    assert (run.status.step, run.status.best.step) == (18, 18)


def test_a_new_monitor_starts_its_best_its_patience_and_its_plateau_afresh():
    a, b = [0, 1, 9, 3, 3, 3, 3, 3, 3, 3], [0, 0, 0, 40, 30, 20, 25, 25, 25, 1]
    config = scored(a, b, scheduler=PLATEAU | {"mode": "max"}, stop={"patience": 3})
    train(config, run_dir="run", at={3: "quit"}, code=75)
    new = ("monitor={name: val/b, mode: min}", "scheduler.mode=min")
    left = train(config, *new, "quit_after_minutes=1e-9", run_dir="run", code=75)
    assert (left.status.step, left.status.best, best_file_step(left)) == (3, None, None)
    assert [info.value for info in left.events(Checkpoints)[-1].saved] == [None, None]

    run = train(config, *new, run_dir="run")
    assert (run.status.step, run.status.best.name, run.status.best.step) == (8, "val/b", 5)
    assert list(run.values("lr").values()) == [0.01] * 7 + [0.005]
    assert best_file_step(run) == 5
    torch.testing.assert_close(run.weights(), run.checkpoint(5)["model"], rtol=0, atol=0)
    assert run.folder.checkpoint_steps() == [2, 5, 8]
    assert "step 2, the best until now, is pinned" in run.log


def test_a_rewind_to_the_old_monitors_time_starts_afresh_too():
    config = scored([0, 9, 1, 1, 1, 1], [0, 0, 2, 5, 4, 3], checkpoint={"keep": None})
    train(config, run_dir="run", at={3: "quit"}, code=75)
    run = train(config, "monitor={name: val/b, mode: max}", run_dir="run", at={4: "rewind 1"})
    assert (run.status.best.value, best_file_step(run)) == (5, 3)


@pytest.mark.parametrize("override", ["monitor=val/loss", "monitor.name=val/loss"])
def test_a_new_monitor_does_not_take_the_old_ones_mode(override):
    train(small_job(monitor={"name": "val/accuracy", "mode": "max"}), run_dir="run", at={4: "quit"}, code=75)
    run = train(None, override, resume="run")
    losses = run.values("val/loss")
    assert best_file_step(run) == min(losses, key=losses.get) != max(losses, key=losses.get)


def test_the_same_command_continues_a_run_that_was_saved_with_another_names_mode():
    config = small_job(monitor={"name": "val/accuracy", "mode": "max"})
    saved = train(config, "monitor={name: val/loss, mode: max}", at={8: "quit"}, code=75)
    run = train(config, "monitor=val/loss")
    assert run.path == saved.path
    assert "monitor.mode changes from max to unset" in run.log
    assert run.status.best.value == min(run.values("val/loss").values())


def test_spelling_out_the_monitor_changes_nothing():
    config = small_job(scheduler=PLATEAU, final_weights="best")
    train(config, run_dir="run", at={8: "quit"}, code=75)
    run = train(config, "monitor={name: val/loss, mode: min}", run_dir="run")
    assert "afresh" not in run.log
    assert_identical(run, train(config))


def test_a_new_monitor_takes_back_an_early_stop_but_leaves_a_run_at_its_limit_alone():
    config = scored([0, 9, 1, 1, 1], [0, 1, 2, 3, 4], stop={"patience": 1})
    assert train(config, run_dir="run").status.step == 2
    assert train(config, "monitor={name: val/b, mode: max}", run_dir="run").status.step == 4
    run = train(config, run_dir="run")
    assert (run.ending, run.status.best.name, best_file_step(run)) == (None, "val/b", 4)


def test_a_wrong_monitor_keeps_the_steps_before_the_first_evaluation():
    config = small_job(callbacks={"scores": here("Scores")}, final_weights="best")
    failed = train(config, "monitor=val/x/loss", run_dir="run", code=2)
    assert failed.folder.checkpoint_steps() == [0, 6]
    assert_identical(train(None, "monitor=val/loss", resume="run"), train(config))


def test_going_back_from_a_wrong_monitor_loses_nothing():
    config = scored([0, 1, 9, 3, 3, 3, 3, 3], scheduler=PLATEAU, stop={"patience": 4})
    train(config, "train.epochs=3", run_dir="run")
    for name in ("val/typo", "val/tpyo"):
        assert train(config, f"monitor={{name: {name}, mode: min}}", run_dir="run", code=2).status.step == 4
    run = train(config, run_dir="run")
    assert_identical(run, train(config))
    assert (run.status.step, run.status.best.step, best_file_step(run)) == (6, 2, 2)


def test_the_score_at_the_start_competes_for_the_best_weights_and_for_nothing_else():
    config = scored([9, 1, 2, 3, 4, 1, 1, 1, 1], scheduler=PLATEAU, stop={"patience": 3, "target": 8})
    train(config, "evaluation.at_start=true", run_dir="run", at={2: "quit"}, code=75)
    run, without = train(None, resume="run"), train(config)
    assert run.values("lr") == without.values("lr") and run.status.step == 7
    assert (run.status.best.step, run.status.best.value, best_file_step(run)) == (0, 9, 0)
    torch.testing.assert_close(run.weights(), run.checkpoint(0)["model"], rtol=0, atol=0)


def test_a_training_monitor_has_no_score_at_the_start():
    assert train(small_job(monitor="train/loss", evaluation={"at_start": True})).status.best.step > 0


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(zip(*points().tensors, strict=True))


@pytest.mark.parametrize("dataset", [part("points"), here("Stream")], ids=["indexed", "stream"])
@pytest.mark.parametrize(
    ("dropped_at_first", "step", "batches"),
    [(False, 5, [5, 5, 5]), (False, 8, [6, 5, 5]), (True, 4, [6, 6, 6]), (True, 7, [5, 6, 6])],
)
def test_drop_last_changes_from_where_the_run_is(dataset, dropped_at_first, step, batches):
    data = {"train": dataset, "batch_size": 4, "shuffle": False, "drop_last": dropped_at_first}
    config = small_job(data=data, model=part("net"), optimizer={"_target_": "SGD", "lr": 0.1})
    model = net()
    model.load_state_dict(train(config, run_dir="run", at={step: "quit"}, code=75).checkpoint(0)["model"])
    run = train(None, f"data.drop_last={not dropped_at_first}", resume="run")

    optimizer, (inputs, labels) = torch.optim.SGD(model.parameters(), 0.1), points().tensors
    for count in batches:
        for rows in torch.arange(22).split(4)[:count]:
            optimizer.zero_grad()
            cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    torch.testing.assert_close(run.weights(), model.state_dict())


@pytest.mark.parametrize(("dropped_at_first", "steps"), [(False, 16), (True, 17)])
def test_a_schedule_still_ends_with_the_run_after_drop_last_changed(dropped_at_first, steps):
    config = small_job(scheduler={"_target_": "OneCycleLR", "max_lr": 0.1})
    train(config, f"data.drop_last={dropped_at_first}", run_dir="run", at={8: "quit"}, code=75)
    train(None, f"data.drop_last={not dropped_at_first}", resume="run", at={12: "quit"}, code=75)
    rates = train(None, resume="run").values("lr")
    expected = train(config | {"train": {"steps": steps}}).values("lr")
    assert list(rates.items())[8:] == list(expected.items())[8:]


def test_a_run_of_format_1_takes_a_metric_and_a_monitor():
    old = Trained(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", "old", symlinks=True))
    train(None, "metrics=[top_k, accuracy]", "metrics.0.k=2", "monitor=val/top2", resume="old")
    assert (old.status.best.name, best_file_step(old)) == ("val/top2", old.status.best.step)
    assert old.status.best.value == max(old.values("val/top2").values())
    assert None not in column(old, "train/accuracy") and 4 in old.folder.checkpoint_steps()


def test_folds_that_are_still_to_do_take_the_change_and_the_log_names_the_others():
    config = small_job(data={"train": part("points", count=24), "batch_size": 4}, folds=3, metrics=[])
    train(config, "folds.only=[1]", run_dir="run")
    train(config, run_dir="run", at={6: "quit"}, code=75)
    run = train(config, "metrics=[accuracy]", "monitor=val/accuracy", run_dir="run")
    monitors = [Trained(fold.path).status.best.name for fold in run.folder.members()]
    assert monitors == ["val/loss", "val/accuracy", "val/accuracy"]
    assert "fold 1 has ended; not applied: monitor.name" in run.log


@pytest.mark.parametrize("how", ["variable", "override", "live"])
def test_a_rate_from_the_environment_that_max_lr_refers_to_is_scaled_once(monkeypatch, how):
    config = small_job(scheduler={"_target_": "OneCycleLR", "max_lr": "${optimizer.lr}"})
    expected = train(config, "optimizer.lr=0.04").values("lr")
    monkeypatch.setenv("RATE", "0.01")
    train(config, "optimizer.lr=${env:RATE}", run_dir="run", at={2: "quit"}, code=75)
    monkeypatch.setenv("RATE", "0.02")
    commands = ["set optimizer.lr=0.04", "quit"] if how == "live" else "quit"
    train(None, resume="run", at={4: commands}, code=75)
    monkeypatch.setenv("RATE", "0.04" if how == "variable" else "0.02")
    run = train(None, *(["optimizer.lr=0.04"] if how == "override" else []), resume="run")
    assert list(run.values("lr").values())[4:] == pytest.approx(list(expected.values())[4:])
