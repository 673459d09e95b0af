"""Real processes that hang and crash, and the user's line in what is told of it."""

import json
import resource
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

from tests.faults import stuck
from tests.faults.job import wait_until_gone
from tests.support.process import PATIENCE_SECONDS, is_watchdog, wait_for
from tests.support.service import TOKEN, Service, assert_keeps_the_secret
from tests.support.training import Trained, small_job, train, write_config
from tui_trainer.run.events import Stacks
from tui_trainer.run.read.reader import FolderReader
from tui_trainer.run.removal import Removal
from tui_trainer.run.status import read_snapshot
from tui_trainer.run.vitals import Vitals

pytestmark = pytest.mark.slow

LIMIT_SECONDS = 1.5
SOON = f"stall.after_minutes={LIMIT_SECONDS / 60}"


class Run(Trained):
    def __init__(self, cli):
        super().__init__("run")
        self._cli = cli
        config = small_job(step=f"{stuck.__file__}:step", train={"steps": 10**6, "steps_per_epoch": 10**6})
        config["data"]["collate"] = f"{stuck.__file__}:collate"
        write_config(config | {"notify": {"urls": "${env:HOOK}"}})

    def start(self, *words):
        def without_core_files():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        return self._cli.start("job.yaml", "--run-dir", "run", *words, preexec_fn=without_core_files)

    def wait_for(self, condition):
        def fitting():
            return self.folder.status_file.exists() and condition(status := self.status) and status

        return wait_for(fitting, "a status")

    def wait_until_watched(self):
        """It trains, and its watchdog knows that."""
        status = self.wait_for(lambda status: status.state == "running" and status.step > 8)
        Vitals.of(self.folder, status).ask()
        self.assert_goes_on()

    def wait_for_stall_at(self, name):
        """On a loaded machine a healthy step may have outlasted the limit before."""
        return self.wait_for(lambda status: stuck.line(name) in status.alerts.get("stall", ""))

    def assert_goes_on(self):
        step = self.status.step
        self.wait_for(lambda status: status.step > step + 5 and not status.stalled)

    def wait_while_watched(self, seconds):
        """The watchdog beats at most once a second."""
        vitals = Vitals.of(self.folder, self.status)
        first = wait_for(vitals.note).beat
        wait_for(lambda: vitals.note().beat > first + seconds)


@pytest.fixture
def service(monkeypatch):
    with Service() as service:
        monkeypatch.setenv("HOOK", service.url)
        yield service


@pytest.fixture
def run(cli, service):
    return Run(cli)


def test_a_step_and_a_worker_hang_and_go_on_and_then_the_worker_crashes(run, cli, service, monkeypatch):
    process = run.start(SOON, "data.workers=1")
    run.wait_until_watched()

    Path("hang-train-0").touch()
    run.wait_for_stall_at("hang")
    assert json.loads(cli.run("status", "run", "--json").stdout)["stalled"] is True
    assert " stalled " in cli.run("ls", ".").stdout
    refused = cli.run("ctl", "run", "save", code=1).stderr
    assert "is now stalled" in refused and stuck.line("hang") in refused
    wait_for(lambda: [message for message in service.messages if stuck.line("hang") in message["message"]])
    Path("hang-train-0").unlink()
    run.assert_goes_on()
    assert not run.status.stacks and "the stall is over" in run.log

    Path("freeze-train-0").touch()
    run.wait_for_stall_at("freeze")
    assert not read_snapshot(run.folder).stalled, "the trainer cannot have written this"
    assert f"> {Path(stuck.__file__).parent}/{stuck.line('freeze')}" in cli.run("ctl", "run", "stack").stdout
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another-host")
        reader = FolderReader(run.folder)
        assert wait_for(lambda: (status := reader.status()) and reader.certain and status).stalled
    Path("freeze-train-0").unlink()
    run.assert_goes_on()

    Path("freeze-loading").touch()
    assert "loader worker 0 is at" in run.wait_for_stall_at("freeze").alerts["stall"]
    assert stuck.line("freeze") in cli.run("status", "run").stdout.partition("loader worker 0:\n")[2]
    Path("crash-loading").touch()
    Path("freeze-loading").unlink()
    printed = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, run.status.stalled) == (1, False)
    assert f"loader worker 0 crashed with SIGSEGV; it was last at {stuck.line('crash')}" in run.status.reason
    wait_for(lambda: [message for message in service.messages if message["title"] == "small: failed"])
    assert not list(run.path.glob(".watchdog*"))
    assert_keeps_the_secret(Path(), *printed)


@pytest.mark.parametrize("how", ["hang", "freeze"])
def test_quit_ends_a_stalled_run_with_75_and_it_can_be_continued(run, service, how):
    process = run.start("stall.after_minutes=0.08", "stall.action=quit")
    run.wait_until_watched()
    children = psutil.Process(process.pid).children()
    assert TOKEN not in str([child.cmdline() for child in children])
    Path(f"{how}-train-0").touch()
    assert process.wait(PATIENCE_SECONDS) == 75
    wait_until_gone(*children)

    status = run.status
    assert (status.state, status.exit_code, status.ended_by) == ("interrupted", 75, "stall")
    assert stuck.line(how) in status.reason and stuck.line(how) in run.log
    ((title, body),) = ((message["title"], message["message"]) for message in service.messages)
    assert title == "small: stalled" and f"{stuck.line(how)}, so it quits" in body

    Path(f"{how}-train-0").unlink()
    assert train("job.yaml", "train.steps=3", "notify.urls=[]", resume="run").status.stacks == []
    assert not list(run.path.glob(".watchdog*"))


def test_slow_work_a_pause_and_a_suspension_are_no_stall(run, cli):
    Path("hang-setup").touch()
    process = run.start("stall.after_minutes=0.05", f"callbacks.busy={stuck.__file__}:Busy")
    run.wait_for(lambda status: status.live)
    wait_for(lambda: stuck.line("hang") in cli.run("ctl", "run", "stack", code=None).stdout)
    run.wait_while_watched(3)
    Path("hang-setup").unlink()
    run.wait_until_watched()

    for place, command in (("saving", "save"), ("val-0", "eval"), ("compiling", None)):
        Path(f"hang-{place}").touch()
        asking = command and cli.start("ctl", "run", command)
        vitals = Vitals.of(run.folder, run.status)
        answer = wait_for(lambda v=vitals: stuck.line("hang") in str(one := v.ask()[0]) and one)
        assert answer.work == ("other" if command == "eval" else "excused")
        run.wait_while_watched(3)
        Path(f"hang-{place}").unlink()
        assert not asking or asking.wait(PATIENCE_SECONDS) == 0

    cli.run("ctl", "run", "pause")
    run.wait_while_watched(3)
    cli.run("ctl", "run", "continue")
    (watchdog,) = filter(is_watchdog, psutil.Process(process.pid).children())
    for suspended in ([process], [process, watchdog]):  # by Ctrl+Z, and by a scheduler
        for one in suspended:
            one.send_signal(signal.SIGSTOP)
        time.sleep(4)
        for one in suspended:
            one.send_signal(signal.SIGCONT)
        run.assert_goes_on()
    assert not run.events(Stacks)


@pytest.mark.parametrize("how", ["crash", "kill"])
def test_a_dead_run_tells_the_signal_its_last_stack_and_its_memory(run, cli, service, how):
    process = run.start()
    run.wait_until_watched()
    (watchdog,) = psutil.Process(process.pid).children()
    if how == "kill":
        Path("hang-train-0").touch()
        wait_for(lambda: stuck.line("hang") in str(Vitals.of(run.folder, run.status).ask()))
        process.kill()
    else:
        Path("crash-train-0").touch()
    number, line = (signal.SIGKILL, "hang") if how == "kill" else (signal.SIGSEGV, "crash")
    assert process.wait(PATIENCE_SECONDS) == -number
    wait_until_gone(watchdog)

    (message,) = wait_for(lambda: service.messages)
    assert message["title"] == "small: lost"
    for words in (cli.run("status", "run").stdout, run.log, message["message"]):
        assert f"{number.name}; it was last at {stuck.line(line)}; it held " in words
    assert run.status.stacks[0].line.endswith(stuck.line(line))
    Removal(run.path).carry_out()
    assert not run.path.exists()


def test_one_of_two_ranks_hangs_and_then_crashes(run, cli):
    process = run.start(SOON, "devices=2")
    run.wait_until_watched()
    Path("freeze-train-1").touch()
    assert f"rank 1 is at {stuck.line('freeze')}" in run.wait_for_stall_at("freeze").alerts["stall"]
    first, _, second = cli.run("ctl", "run", "stack").stdout.partition("rank 1:\n")
    assert "rank 0:\n" in first and stuck.line("freeze") not in first and stuck.line("freeze") in second

    everyone = psutil.Process(process.pid).children(recursive=True)
    Path("crash-train-1").touch()
    Path("freeze-train-1").unlink()
    assert process.wait(PATIENCE_SECONDS) == 1
    assert f"rank 1 crashed with SIGSEGV; it was last at {stuck.line('crash')}; it held" in run.status.reason
    wait_until_gone(*everyone)


def test_a_sweep_shows_its_stalled_trial_and_sends_one_message_at_its_end(run, cli, service):
    words = "job.yaml", "optimizer.lr=0.1,0.01", "train.steps=120", SOON, "--run-dir", "run"
    process = cli.start("sweep", *words)
    run.wait_for(lambda status: status.step > 8)
    Path("hang-train-0").touch()
    status = run.wait_for(lambda status: stuck.line("hang") in str(status.alerts))
    assert status.stalled and stuck.line("hang") in cli.run("ctl", "run", "stack").stdout
    Path("hang-train-0").unlink()
    assert process.wait(PATIENCE_SECONDS) == 0
    wait_for(lambda: service.messages[-1]["title"] != "small: stalled")
    assert [one["title"] for one in service.messages if one["type"] != "warning"] == ["small: finished"]
