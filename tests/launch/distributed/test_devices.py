"""`devices: N`, by the installed command."""

import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.launch.distributed.support import (
    assert_alike,
    endless_job,
    followers_of,
    notes,
    part,
    plain_job,
    wait_until_gone,
)
from tests.support.process import wait_for, wait_for_status
from tests.support.terminal import Terminal
from tests.support.training import Trained, train, write_config
from tui_trainer import fit
from tui_trainer.run.events import Ranks

pytestmark = pytest.mark.slow

TIME_OUT_SECONDS = 15
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def wait_for_steps(run_dir, past=0):
    return wait_for_status(run_dir, lambda status: status.state == "running" and status.step > past + 6)


def test_headless_through_a_long_pause_and_the_death_of_each_rank(cli, tmp_path):
    config = write_config(endless_job(tmp_path) | {"devices": 2, "log": {"system": True}})
    command, run = (config, f"distributed.timeout_minutes={TIME_OUT_SECONDS / 60}"), Trained("runs/small/001")
    process = cli.start(*command)
    wait_for_steps(run.path)
    (follower,) = followers_of(process.pid)
    for member in (psutil.Process(process.pid), follower):
        assert {one.laddr.ip for one in member.net_connections("inet")} <= LOOPBACK
    held = [Path(file.path).name for file in follower.open_files() if file.path.startswith(str(run.path))]
    assert all(name.startswith(".watchdog-") for name in held)  # the run's own files are the leader's
    newest = wait_for(
        lambda: [e for e in run.events(Ranks) if all(one.samples_per_second for one in e.ranks)]
    )[-1]
    assert [reading.rank for reading in newest.ranks] == [0, 1]
    assert all(reading.memory > 50 << 20 for reading in newest.ranks)

    cli.run("ctl", run.path, "pause")
    time.sleep(TIME_OUT_SECONDS + 1)
    paused_at = notes(tmp_path, 0)[-1]["step"]
    assert (run.status.state, run.status.step, notes(tmp_path, 1)[-1]["step"]) == (
        "paused",
        paused_at,
        paused_at,
    )
    cli.run("ctl", run.path, "continue")
    follower.send_signal(signal.SIGHUP)
    wait_for_steps(run.path, paused_at)

    follower.kill()
    assert "rank 1: its process was killed by SIGKILL" in process.communicate(timeout=60)[1]
    assert (process.returncode, run.status.state) == (1, "failed")

    process = cli.start(*command)
    wait_for_steps(run.path, run.status.step)
    followers = followers_of(process.pid)
    process.kill()
    wait_until_gone(followers)
    assert run.log.count("continuing from step") == 1


def test_detached_with_a_followers_output_in_the_log(cli, tmp_path):
    config = endless_job(tmp_path, mishap=part("Mishap", what="raise", step=8)) | {"devices": 2}
    cli.run(write_config(config), "--detach", "--headless", "--run-dir", "run")
    cli.adopt(Trained("run").status.pid)
    assert wait_for_status("run", lambda status: status.state == "failed").reason.startswith(
        "rank 1: KeyError"
    )
    assert "[rank 1] last words" in Trained("run").log


def test_the_dashboard_steers_all_ranks_and_detaches(cli, tmp_path):
    config = write_config(endless_job(tmp_path) | {"devices": 2, "log": {"system": True}})
    terminal = Terminal(cli, columns=120, rows=40)
    terminal.run(config, "--run-dir", "run")
    leader = wait_for_steps("run").pid
    cli.adopt(leader)
    (follower,) = followers_of(leader)
    terminal.press("l")
    wait_for(lambda: all(notes(tmp_path, rank)[-1]["lr"] == 0.005 for rank in (0, 1)))
    terminal.press(terminal.wait_for(r"(\d) System")[1])
    terminal.wait_for(r"rank 1 .* \d+ samples/s, [\d.]+ [MG]i?B")
    terminal.press("d")
    assert terminal.exit_code() == 0
    terminal.hang_up()
    wait_for_steps("run", Trained("run").status.step)

    follower.send_signal(signal.SIGTERM)
    status = wait_for_status("run", lambda status: status.state == "interrupted")
    wait_until_gone([follower])
    assert Trained("run").checkpoint()["step"] == status.step == notes(tmp_path, 1)[-1]["step"]


def test_o_leaves_one_run_of_several_ranks_for_another(cli, tmp_path):
    config = endless_job(tmp_path) | {"devices": 2}
    terminal = Terminal(cli, columns=120, rows=40)
    write_config(config | {"name": "other", "seed": 1}, "other.yaml")
    terminal.run(write_config(config))
    leader = wait_for_steps("runs/small/001").pid
    cli.adopt(leader)
    earlier = followers_of(leader)
    for keys, shown in (("o", "Open a config"), ("other.yaml\r", "differs from this run")):
        terminal.press(keys)
        terminal.wait_for(shown)
    terminal.press("n")
    assert wait_for_steps("runs/other/001").pid == leader
    wait_until_gone(earlier)
    left = Trained("runs/small/001")
    assert (left.status.state, left.checkpoint()["step"]) == ("interrupted", left.status.step)
    followers = followers_of(leader)
    terminal.press("\x03")
    assert terminal.exit_code() == 75 and len(followers) == 1
    wait_until_gone(followers)


def test_fit_starts_the_ranks_for_each_fold(tmp_path, monkeypatch):
    (tmp_path / "types.py").write_text("raise RuntimeError('this is not the standard library')")
    monkeypatch.syspath_prepend(tmp_path)  # where the folder of a config's files is, after the first fold
    config = plain_job(folds=2)
    del config["data"]["val"]
    together, alone = Trained(fit(config, "devices=2").run_dir), train(config, "data.batch_size=8")
    for number in (1, 2):
        assert_alike(*(Trained(run.folder.member("fold", number).path) for run in (together, alone)))
        assert "training on 2 ranks" in Trained(together.folder.member("fold", number).path).log
