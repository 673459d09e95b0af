"""The commands on other programs' TensorBoard folders."""

import json
import math
import os
import sys
from pathlib import Path

import pytest

from tests.support.event_files import write_scalars
from tests.support.terminal import Terminal
from tests.support.training import small_job, train


@pytest.fixture
def file():
    return write_scalars("logs/a", {"Loss/train": {0: 2, 90: 0.5}, "=x\x1b[2J\nstate": {10: math.nan}})


def test_status_says_only_what_the_files_tell(command, file):
    lines = command("status", "logs/a").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["run", "state", "step", "time", "Loss/train", r"=x\x1b[2J"]
    assert "active" in lines[1]
    os.utime(file, (0, 0))
    status = json.loads(command("status", "logs/a", "--json").stdout)
    assert (status["state"], status["ended_by"], status["actions"]) == ("idle", None, [])
    assert (status["step"], status["seconds"], status["metrics"]["Loss/train"]) == (90, 90, 0.5)


def test_export_writes_each_point_and_nothing_into_the_folder(command, file):
    before = file.parent.stat().st_mtime_ns, file.stat().st_mtime_ns
    command("export", "logs/a", "out.csv")
    rows = '0,,Loss/train,2.0\n10,,"\'=x\x1b[2J\nstate",nan\n90,,Loss/train,0.5\n'
    assert Path("out.csv").read_text() == f"step,epoch,name,value\n{rows}"
    assert (file.parent.stat().st_mtime_ns, file.stat().st_mtime_ns) == before


def test_a_folder_of_runs_says_which_is_meant(command, file):
    os.utime(write_scalars("logs/b", {"loss": {1: 1}}), (0, 0))
    assert "holds 2 runs, which ls lists. This is the newest, logs/a" in command("status", "logs").stderr


def test_ls_lists_a_run_of_ours_once(command, file):
    train(small_job(log={"tensorboard": True}), run_dir="logs/ours")
    assert [run["run"] for run in json.loads(command("ls", "logs", "--json").stdout)] == [
        "logs/ours",
        "logs/a",
    ]
    assert command("ls", "logs").stdout.splitlines()[-1].split()[:4] == ["logs/a", "active", "90", "-"]
    command("export", "logs/ours", "journal.csv")
    assert command("export", "logs/ours/tensorboard", "copy.csv").stdout.startswith(
        f"wrote {len(Path('journal.csv').read_text().splitlines()) - 1} rows"
    )


@pytest.mark.parametrize(
    "words", ["ctl logs/a pause", "eval logs/a", "export logs/a a.pt", "--resume logs/a"]
)
def test_what_needs_a_run_of_ours_is_refused(command, file, words):
    assert "it holds TensorBoard's files" in command(*words.split(), code=2).stderr


def test_without_the_extra_it_says_what_to_install(command, file, monkeypatch):
    monkeypatch.delitem(sys.modules, "tui_trainer.run.read.tensorboard.scalars", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "pip install 'tui-trainer[tensorboard]'" in command("status", "logs/a", code=2).stderr
    assert "pip install 'tui-trainer[tensorboard]'" in command("ls", "logs").stderr


@pytest.mark.slow
def test_attach_overlays_a_folder_of_runs_and_closes(cli, file):
    os.utime(write_scalars("logs/older", {"loss": {1: 1, 2: 3}}), (0, 0))
    terminal = Terminal(cli)
    terminal.run("attach", "logs")
    terminal.wait_for("Loss/train +0.5000 +90")
    terminal.wait_for("━ older")
    terminal.press("q")
    assert terminal.exit_code() == 0
    terminal.wait_for("logs/a: active at step 90")
    assert "Continue with" not in terminal.text
