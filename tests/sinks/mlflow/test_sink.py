import importlib.util
import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.callbacks.parts import ODD_TEXT
from tests.callbacks.tools import ours, own
from tests.sinks.mlflow.server import Server
from tests.support.process import is_watchdog, wait_for, wait_for_status
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer.run.text import printable
from tui_trainer.sinks.mlflow import sink

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("mlflow"), reason="`make test-slow` installs MLflow"),
]
# Slow enough for the server to keep up, also on a busy machine.
PACED = """
import time

class Paced:
    def step_end(self, run, applied):
        time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.kill()


@pytest.fixture
def server(shared_server):
    shared_server.start()
    return shared_server


@pytest.fixture
def patient(monkeypatch):
    """A busy machine must not pass for a slow server."""
    monkeypatch.setattr(sink, "_LAST_SECONDS", 200)
    monkeypatch.setattr(sink, "_LAST_SECONDS_IF_INTERRUPTED", 200)
    monkeypatch.setattr(sink, "_SILENT_SECONDS", dict.fromkeys(sink._SILENT_SECONDS, 200))
    monkeypatch.setattr(sink.Mlflow, "closing_seconds", 220)


def job(uri, name, **keys):
    return small_job(name=name, log={"system": False, "mlflow": {"uri": uri}}, **keys)


def by_key(pairs):
    return {pair["key"]: pair["value"] for pair in pairs}


def assert_has_history(server, remote, run):
    names = {row.name for row in run.history()}
    assert set(by_key(remote["data"]["metrics"])) == names
    for name in names:
        assert server.points(remote, name) == list(run.values(name).items())


def test_a_resume_continues_the_same_run(server, patient, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-token")
    config = job(server.uri, "resumed", vars={"token": "${env:TOKEN}", "odd [key]": "x" * 9000})
    train(config, run_dir="run", at={8: "rewind 6", 9: ["eval", "eval"], 10: "quit"}, code=75)
    assert [run["info"]["status"] for run in server.runs("resumed")] == ["KILLED"]
    run = train(config, "train.epochs=4", run_dir="run")
    (remote,) = server.runs("resumed")
    assert (remote["info"]["status"], remote["info"]["run_name"]) == ("FINISHED", "resumed/run")
    assert_has_history(server, remote, run)
    params, tags = by_key(remote["data"]["params"]), by_key(remote["data"]["tags"])
    assert (params["train.epochs"], tags["changed.train.epochs"]) == ("3", "4")
    assert params["vars.token"] == "${env:TOKEN}" and "s3cr3t" not in json.dumps(remote)
    assert "MLflow" not in run.log


def test_the_run_is_tagged_with_the_steps_that_going_back_undid(server, patient):
    run = train(job(server.uri, "rewound"), run_dir="run", at={10: "quit"}, code=75)
    assert "undone_steps" not in by_key(server.runs("rewound")[0]["data"]["tags"])
    train(None, resume=run.folder.checkpoint(6), at={8: "lr 0.5x"})
    (remote,) = server.runs("rewound")
    assert by_key(remote["data"]["tags"])["undone_steps"] == "7-10"
    assert [step for step, _ in server.points(remote, "lr")].count(10) == 2


def test_it_catches_up_after_an_outage_and_a_kill(server, patient, cli):
    Path("paced.py").write_text(PACED)
    keys = {"callbacks": {"paced": "paced.py:Paced"}, "train": {"steps": 10**6, "steps_per_epoch": 50}}
    config = write_config(job(server.uri, "outage", **keys))
    process = cli.start(config, "--run-dir", "run", stdout=None, stderr=None)

    def sent():
        time.sleep(0.5)  # asking without a pause would crowd out the uploader
        return max((len(server.points(run, "lr")) for run in server.runs("outage")), default=0)

    wait_for(sent, "the first points")
    (uploader,) = (one for one in psutil.Process(process.pid).children() if not is_watchdog(one))
    assert uploader.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    server.kill()
    down_at = wait_for_status("run", lambda status: "sink log.mlflow" in status.alerts).step
    wait_for_status("run", lambda status: status.step > down_at + 10)
    server.start()
    wait_for(lambda: sent() > down_at + 10, "the points of the outage")
    wait_for_status("run", lambda status: "sink log.mlflow" not in status.alerts)

    process.kill()
    process.wait()
    wait_for(lambda: not uploader.is_running() or uploader.status() == "zombie", "the uploader to leave")
    run = train(config, f"train.steps={Trained('run').status.step + 10}", run_dir="run")
    (remote,) = server.runs("outage")
    assert_has_history(server, remote, run)


def test_a_server_that_hangs_changes_nothing_and_gets_the_run_later(server, cli):
    server.signal(signal.SIGSTOP)
    try:
        run = train(job(server.uri, "hung"), run_dir="run")
    finally:
        server.signal(signal.SIGCONT)
    assert_identical(run, train(small_job(), run_dir="without"))
    assert "Send the rest with: tui-trainer sync run" in run.log
    assert cli.run("sync", "run").stdout == "MLflow has all of run\n"
    (remote,) = server.runs("hung")
    assert remote["info"]["status"] == "FINISHED"
    assert_has_history(server, remote, run)


def test_a_dead_server_is_named_without_its_password(tmp_path, patient, cli):
    uri = Server(tmp_path).uri.replace("//", "//me:s3cr3t@")
    run = train(job(uri, "dead"), run_dir="run")
    assert "MLflow does not have all of this run: Connection refused" in run.log and "s3cr3t" not in run.log
    assert "Connection refused" in cli.run("sync", "run", code=1).stderr


def test_samples_become_text_files(server, patient):
    talk = ours("Periodic", function=own("say_odd_things", _partial_=True), every_steps=6)
    config = job(server.uri, "talking", callbacks={"talk": talk})
    train(config, run_dir="run", at={8: "quit"}, code=75)
    assert "MLflow" not in train(config, run_dir="run").log
    (remote,) = server.runs("talking")
    files = server.files(remote)
    assert [files[f"samples/train/loss/step-{step:08d}.txt"].split()[1] for step in (6, 12, 18)] == [
        "6",
        "12",
        "18",
    ]
    assert list(files.values()).count(printable(ODD_TEXT)) == 3 and len(files) == 6
