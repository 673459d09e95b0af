"""Each test takes a piece of advice as it was printed, and follows it."""

import re
import shlex
from pathlib import Path

import pytest

from tests.cli.parts import own
from tests.support.parts import net
from tests.support.training import Trained, assert_identical, part, small_job, train, write_config
from tui_trainer import fit
from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.main import app
from tui_trainer.errors import Refusal
from tui_trainer.launch.resolve.choosing import Request, choose
from tui_trainer.launch.summary import summary


def said(run):
    return summary(run.folder, run.status)


def follow(text, *more, code=0):
    """Trains by the command in the text, read as a shell and then the program would read it."""
    command = re.search(r"tui-trainer (.*?)( continues it)?$", text, re.MULTILINE)[1]
    arguments = app.parse_args([*shlex.split(command), *more], exit_on_error=False)[1]
    flags, (files, overrides) = arguments.kwargs["flags"], split_words(arguments.args)
    options = {"run_dir": flags.run_dir, "resume": flags.resume, "fresh": flags.fresh}
    return train(files[0] if files else None, *overrides, **options, code=code)


def override_in(text):
    return re.search(r"[a-z_]+(\.[a-z_]+)+=[\w.+-]+", text)[0]


@pytest.mark.parametrize("action", ["quit", "stop"])
def test_a_run_that_was_left_continues(action):
    left = train(small_job(), run_dir="it's a run", at={4: action}, code=None)
    assert_identical(follow(said(left)), train(small_job()))


def test_a_run_that_was_passed_over_continues():
    left = train(small_job(name="a b"), at={4: "quit"}, code=75)
    other = train(small_job(name="a b"), "model.dropout=0.5")
    assert follow(other.log).path == left.path and left.status.state == "finished"


def test_a_diverged_run_goes_back():
    def step(model, batch, context):
        return context.loss(model(batch[0]), batch[1]) * (1 if context.step < 9 or mended else float("nan"))

    mended, config = False, small_job(step=step, metrics=[])
    advice = said(train(config, run_dir="run", code=3)).rpartition("with: ")[2]
    assert advice == "fit(config, 'nan.rollbacks=3', resume='run')"  # no command could build `step`
    mended = True
    assert eval(advice, {"fit": fit, "config": config}).state == "finished"


def test_a_run_that_never_took_a_step_is_not_to_be_continued():
    assert "--resume" not in said(train(small_job(model=own("Faulty", when="nan")), code=3))
    failed = train(small_job(model=own("Faulty", when="training")), code=1)
    assert "--resume" not in said(failed) and "start it again" in said(failed)
    assert "passed over" not in train(small_job()).log


@pytest.mark.parametrize("named", [{}, {"run_dir": Path("run")}, {"resume": Path("runs/small/001")}])
def test_a_new_run_starts_in_the_way_that_an_ended_one_names(named):
    job = write_config(small_job(train={"epochs": 1}))
    ended = train(job, run_dir=named.get("run_dir"))
    words = choose(Request([job], **named)).outcome()[0]
    anew = {"fresh": True} if "--fresh" in words else {"run_dir": "other"}
    assert ("--fresh" in words) != ("Another --run-dir" in words) == ("run_dir" in named)
    assert ("in place of --resume" in words) == ("resume" in named)
    new = train(job, **anew)
    assert new.path != ended.path and new.ending.state == "finished"


def test_in_python_the_advice_is_in_python(capsys):
    config = small_job(model=net(), train={"epochs": 1})
    for _ in range(2):
        fit(config, run_dir="run")
    assert "Another run_dir starts a new run" in capsys.readouterr().out


def test_a_monitor_of_unknown_direction_is_written_out():
    config = small_job(step=part("scored", scores=[1, 2, 3]), metrics=[])
    reason = train(config, "monitor=val/score", code=2).ending.reason
    assert train(config, "monitor=" + re.search(r"\{.*\}", reason)[0]).status.best.value == 3


def test_a_missing_value_is_given():
    job = write_config(small_job(optimizer={"_target_": "SGD", "lr": "RATE"}))
    job.write_text(job.read_text().replace("RATE", "???"))
    with pytest.raises(Refusal) as refusal:
        train(job)
    assert train(job, override_in(str(refusal.value)).replace("VALUE", "0.1")).status.lr == 0.1


@pytest.mark.parametrize("scheduler", [None, {"_target_": "OneCycleLR", "max_lr": 1e-9}])
def test_the_suggested_rate_is_trained_at(command, scheduler):
    job = write_config(small_job(data={"train": part("points", count=640)}, scheduler=scheduler))
    override = override_in(command("find-lr", job, "--steps", 60).stdout.rpartition("suggestion")[2])
    peak = max(train(job, override).values("lr").values())
    assert peak == pytest.approx(float(override.partition("=")[2]), rel=0.05)


def test_a_run_without_held_out_sets_is_scored_on_its_training_set(command):
    run = train(small_job(data={"train": part("points")}))
    flag = re.search(r"--set \w+", command("eval", run.path, code=2).stderr)[0]
    assert "train/loss" in command("eval", run.path, *flag.split()).stdout


def test_one_fold_is_named_for_its_weights(command):
    train(small_job(data={"train": part("points")}, folds=2, train={"epochs": 1}), run_dir="run")
    fold = command("export", "run", "w.pt", code=2).stderr.split()[-1]
    command("export", fold, "w.pt")
    assert Trained(fold).weights().keys() and Path("w.pt").exists()


def test_a_last_batch_of_one_sample_is_dropped():
    failed = train(small_job(), "data.train.count=21", run_dir="run", code=1)
    run = follow(said(failed), override_in(failed.ending.reason))
    assert_identical(run, train(small_job(), "data.train.count=21", "data.drop_last=true"))


def test_a_wrong_monitor_is_mended():
    config = small_job(callbacks={"ema": {"_target_": "EMA"}})
    failed = train(config, "monitor=val/emma/loss", run_dir="run", code=2)
    name = re.search(r"did you mean (\S+)\?", failed.ending.reason)[1]
    assert follow(said(failed), f"monitor={name}").status.best.name == "val/ema/loss"


@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=["alone", "folds"])
def test_a_run_that_failed_before_its_first_step_starts_again_with_any_config(keys):
    def job(inputs):
        model = {"_target_": "Linear", "in_features": inputs, "out_features": 3}
        return small_job(data={"train": part("points")}, model=model, **keys)

    assert "start it again" in said(train(job(5), run_dir="run", code=1))
    again, expected = train(job(4), run_dir="run"), train(job(4))
    assert again.status.metrics == expected.status.metrics
