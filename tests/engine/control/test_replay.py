"""Replay's special cases. `test_replay_property.py` has the general one."""

import signal
import subprocess

import pytest

from tests.engine.jobs import fault, replay, weighted
from tests.support.process import wait_for_status
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer.errors import Refusal


def test_a_replay_takes_no_steering_and_can_itself_be_replayed():
    run = train(small_job(seed=None), at={3: "lr 0.5x", 7: "eval", 14: "stop"})
    again = replay(run, at={5: ["lr 0.1x", "rewind 0", "stop", "save"], 8: "profile 2"})
    assert any(words.startswith("profiled 2 steps") for _, _, words in again.answers())
    assert [ok for _, ok, _ in again.answers()][:4] == [False, False, False, True]
    assert_identical(run, again)
    assert_identical(run, replay(again, "third"))


@pytest.mark.parametrize("quit_at", [2, 3, 6, 7, 14])
def test_a_replay_that_is_quit_keeps_its_remaining_changes(quit_at):
    steering = {3: "lr 0.5x", 6: ["eval", "set loss.weights.fit=3"], 9: "lr 3x", 14: ["eval", "stop"]}
    run = train(small_job(loss=weighted(margin=0.5)), at=steering)
    replay(run, at={quit_at: "quit"}, code=75)
    again = train(None, resume="replayed")
    assert_identical(run, again)
    assert again.status.step == 14
    assert train(None, resume="replayed", at={16: "lr 0.5x"}).status.lr_factor == 0.75  # an ordinary run now


def test_a_replay_that_was_killed_goes_on_by_the_same_command():
    run = train(small_job(), at={8: "lr 0.5x", 14: "lr 3x"})
    replay(run, at={10: "quit"}, code=75).folder.checkpoint(10).unlink()
    assert_identical(run, replay(run))


@pytest.mark.parametrize(
    "words", [["lr", "0.5x"], ["set", "train.clip_norm=0.1"], ["quit"], ["stop"], ["eval"]]
)
def test_what_a_callback_sent_happens_once(words):
    config = small_job(callbacks={"sender": fault("Sender", step=8, words=words)})
    train(config, code=None)
    run = train(config)
    assert_identical(run, replay(run))


@pytest.mark.parametrize("key", ["optimizer.lr", "optimizer.weight_decay", "scheduler.gamma"])
def test_an_argument_that_a_later_launch_left_out(key):
    config = small_job(scheduler={"_target_": "StepLR", "step_size": 1, "gamma": 0.5})
    train(config, "optimizer.weight_decay=0.4", run_dir="run", at={8: "quit"}, code=75)
    run = train(None, f"~{key}", resume="run")
    again = replay(run)
    assert_identical(run, again)
    assert "may not be exact" not in again.log


@pytest.mark.parametrize("overrides", [[], ["train.steps_per_epoch=4", "train.epochs=5"]])
def test_a_stream(overrides):
    config = small_job(checkpoint={"every_steps": 2}, scheduler="CosineAnnealingLR")
    config["data"] |= {"train": fault("Stream")}
    train(config, *overrides, at={6: ["lr 0.5x", "eval"], 9: "rewind 8", 12: ["lr 3x", "quit"]}, code=75)
    run = train(config, *overrides, at={13: "set train.epochs=4"})
    assert_identical(run, replay(run))


def test_a_change_that_no_replay_can_follow_is_warned_of():
    train(small_job(), run_dir="run", at={8: "quit"}, code=75)
    run = train(small_job(), "speed.fused=false", run_dir="run")
    assert "may not be exact, as speed.fused changed" in replay(run).log


def test_a_replay_overwrites_nothing_and_needs_the_whole_journal(tmp_path):
    run = train(small_job())
    with pytest.raises(Refusal, match="already holds a run"):
        replay(run, run.path)
    alone = run.folder.checkpoint(12).rename(tmp_path / "alone.pt")
    with pytest.raises(Refusal, match="does not reach back"):
        replay(train(None, resume=alone, run_dir="fork"))
    assert not (tmp_path / "replayed").exists()


@pytest.mark.slow
def test_a_run_that_was_steered_by_ctl_and_killed_replays_exactly(cli):
    config = write_config(small_job(train={"epochs": 100_000}, checkpoint={"every_epochs": 5}))
    process = cli.start(config, "--run-dir", "run", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for_status("run", lambda status: status.step > 10)
    saved = int(cli.run("ctl", "run", "save").stdout.strip().removeprefix("saved step-").removesuffix(".pt"))
    for words in ("lr 0.5x", f"rewind {saved}", "eval", "set optimizer.weight_decay=0.2"):
        cli.run("ctl", "run", *words.split())
    assert "these steps do" in cli.run("ctl", "run", "rewind", 10**9, code=1).stderr
    process.send_signal(signal.SIGKILL)
    process.wait()
    cli.run(config, f"train.steps={Trained('run').status.step + 50}", "--run-dir", "run")
    cli.run("replay", "run", "--run-dir", "again")
    assert Trained("again").status.settings["optimizer.weight_decay"] == 0.2
    assert_identical(Trained("run"), Trained("again"))
