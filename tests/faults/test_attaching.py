"""`--detach`, `attach`, `ctl`, `status` and `ls`, each in a process of its own."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.faults.job import RUN, wait_until_gone
from tests.support.process import PATIENCE_SECONDS, wait_for
from tests.support.training import small_job, train, write_config
from tui_trainer.run import events

slow = pytest.mark.slow


def test_a_detached_run_is_steered_through_its_folder(job, cli):
    assert cli.run("job.yaml", "--detach", "--headless").stdout == f"{RUN}\n"
    trainer = job.wait_until_training()
    assert os.getsid(trainer.pid) == trainer.pid
    job.do("train", "print('x' * 500_000)")  # with nobody left to read it
    assert f"tui-trainer attach {RUN}" in cli.run("job.yaml", code=4).stderr

    paused_at = int(cli.run("ctl", RUN, "pause").stdout.removeprefix("paused at step "))
    for halving in [cli.start("ctl", RUN, "lr", "0.5x") for _ in range(3)]:
        assert halving.wait(PATIENCE_SECONDS) == 0
    status = json.loads(cli.run("status", "runs/small", "--json").stdout)
    assert [status[key] for key in ("state", "step", "lr", "pid")] == [
        "paused",
        paused_at,
        0.00125,
        trainer.pid,
    ]
    assert "has no checkpoint" in cli.run("ctl", RUN, "rewind", "999999", code=1).stderr
    assert cli.run("ctl", RUN, "quit").stdout == f"saved and left at step {paused_at}\n"

    answers = job.events(events.Answered)
    assert [answer.command for answer in answers] == ["pause", *["lr 0.5x"] * 3, "rewind 999999", "quit"]
    assert {(answer.step, answer.source) for answer in answers} == {(paused_at, "ctl")}
    job.assert_saved_where_it_left()
    wait_until_gone(trainer)
    assert "its state is interrupted" in cli.run("ctl", RUN, "save", code=1).stderr


@slow
def test_a_command_that_a_dying_run_never_took_fails_and_never_fires(job, cli):
    process = job.start()
    trainer = job.wait_until_training()
    trainer.suspend()
    wait_for(lambda: trainer.status() == "stopped")
    patient, killed = (cli.start("ctl", RUN, "lr", "0.5x") for _ in range(2))
    wait_for(lambda: len(list(job.path.glob(".command-*"))) == 2)
    killed.kill()
    process.kill()
    assert "is now lost, and it was not carried out" in patient.communicate(timeout=PATIENCE_SECONDS)[1]
    assert patient.returncode == 1
    assert "its state is lost" in cli.run("ctl", RUN, "save", code=1).stderr

    train("job.yaml", at={job.status.step + 20: "quit"}, code=75)
    assert [command for command, _, _ in job.answers()] == ["quit"]
    assert set(job.values("lr").values()) == {0.01}
    assert not list(job.path.glob(".command-*"))


@slow
def test_detach_reports_what_goes_wrong_at_the_start_and_a_run_that_ends_at_once(job, cli):
    detached = ("job.yaml", "--detach", "--headless")
    assert "epochs" in cli.run(*detached, "train.epoch=1", code=2).stderr
    assert "colour" in cli.run(*detached, "model.colour=red", code=2).stderr
    assert not Path("runs").exists()

    Path("slowly").unlink()
    assert cli.run(*detached, "train.steps=1").stdout == f"{RUN}\n"
    assert job.wait_for(lambda status: not status.live).state == "finished"


@slow
def test_several_dashboards_attach_and_leave_and_the_run_goes_on(job, new_terminal):
    first, second = new_terminal(), new_terminal()
    first.run("job.yaml", "--detach")
    first.wait_for(r"\A running .*attached")
    trainer = job.wait_until_training()
    second.run("attach", RUN, "--read-only")
    second.wait_for(r"\A running ")
    second.press("l")
    second.wait_for("✗ .*read-only")
    first.press("p")
    second.wait_for(r"\A paused ")
    first.press("p")
    first.wait_for(r"\A running ")

    first.press("\x03")
    assert first.exit_code() == 0
    first.assert_restored()
    viewer = second.foreground()
    viewers = [viewer, *viewer.children()]
    second.hang_up()
    wait_until_gone(*viewers)
    job.assert_goes_on()
    assert [command for command, _, _ in job.answers()] == ["pause", "continue"]

    first.run("attach", RUN)
    first.wait_for(r"\A running ")
    trainer.kill()
    first.wait_for(r"\A lost ")


def test_attach_shows_the_whole_history_of_an_ended_run(terminal):
    train(small_job(), at={8: "quit"}, code=75)
    run = train(small_job())
    terminal.run("attach", "runs/small")
    terminal.wait_for(r"\A finished ")
    for row in run.events(events.EpochEnded):
        terminal.wait_for(rf" {row.epoch} +{row.values['train/loss']:#.4g} +{row.values['val/loss']:#.4g} ")
    terminal.press("s")
    terminal.wait_for("✗ .*its state is finished")


def test_reading_a_run_loads_no_torch_and_no_user_code(cli):
    train(small_job())
    for words in (["status", RUN], ["ls"], ["ctl", RUN, "save"]):
        imports = cli.run(
            *words, program=(sys.executable, "-X", "importtime", "-m", "tui_trainer"), code=None
        )
        modules = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
        assert "tui_trainer.run.read.reader" in modules
        assert not modules & {"torch", "numpy", "textual", "pydantic", "tui_trainer.config"}


def test_ls_shows_the_keys_in_which_runs_differ(cli):
    train(small_job(), "train.epochs=1")
    train(small_job(), "train.epochs=1", "optimizer.lr=0.5", at={2: "quit"}, code=75)
    Path("runs/small/003").mkdir()
    Path("runs/small/003/run.json").write_text('{"format": 99}')
    listed = cli.run("ls")
    _, first, second = (line.split() for line in listed.stdout.splitlines())
    assert (*first[:3], first[-1]) == (RUN, "finished", "6", "optimizer.lr=0.01")
    assert (*second[1:3], second[-1]) == ("interrupted", "2", "optimizer.lr=0.5")
    assert "format 99" in listed.stderr
    runs = json.loads(cli.run("ls", "runs/small", "--json").stdout)
    assert [run["differs"] for run in runs] == [{"optimizer.lr": 0.01}, {"optimizer.lr": 0.5}]


CLAIM = """
import sys
from pathlib import Path
from tui_trainer.launch.resolve.choosing import Request, choose

print(flush=True)
input()
chosen = choose(Request([Path("job.yaml")], sys.argv[1:]))
print(type(chosen).__name__, chosen.folder.path.name, flush=True)
input()
"""


@slow
def test_ten_seeds_at_one_moment_get_ten_folders_and_equal_commands_share_one(cli):
    write_config(small_job())
    program, seeds = (sys.executable, "-c", CLAIM), [*range(10), 0, 0]
    jobs = [cli.start(f"seed={seed}", program=program, stdin=-1) for seed in seeds]
    for process in jobs:
        process.stdout.readline()
    for process in jobs:
        print(file=process.stdin, flush=True)
    outcomes = [process.stdout.readline().split() for process in jobs]
    assert sorted(name for kind, name in outcomes if kind == "Claim") == [f"{n:03d}" for n in range(1, 11)]
    assert len({name for seed, (_, name) in zip(seeds, outcomes, strict=True) if seed == 0}) == 1
