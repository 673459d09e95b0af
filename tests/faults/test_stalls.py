"""Real processes that hang and crash, and the user's line in what is told of it."""

import json
import re
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.faults import stuck
from tests.faults.job import wait_until_gone
from tests.support.process import PATIENCE_SECONDS, is_watchdog, wait_for
from tests.support.service import TOKEN, assert_keeps_the_secret
from tests.support.terminal import Terminal
from tests.support.training import Trained, small_job, train, write_config
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Alert, Stacks
from tui_trainer.run.read.reader import FolderLink, FolderReader
from tui_trainer.run.removal import Removal
from tui_trainer.run.status import read_snapshot
from tui_trainer.run.vitals import Vitals

pytestmark = pytest.mark.slow

LIMIT_SECONDS = 1.5
SOON = f"stall.after_minutes={LIMIT_SECONDS / 60}"
PAUSING = f"callbacks.pausing={stuck.__file__}:Pausing"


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

    def wait_for_stall_at(self, name, who=""):
        """On a loaded machine a stall may have begun earlier in the step, and is brought up to date."""
        return self.wait_for(lambda status: who + stuck.line(name) in status.alerts.get("stall", ""))

    def start_to_quit(self, how):
        """It hangs in its second step, so that no healthy one has to be quicker than the limit."""
        Path("pause").touch()
        process = self.start("stall.after_minutes=0.08", "stall.action=quit", PAUSING)
        status = self.wait_for(lambda status: status.state == "paused")
        wait_for(Vitals.of(self.folder, status).note)
        children = psutil.Process(process.pid).children()
        assert TOKEN not in str([child.cmdline() for child in children])
        Path(f"{how}-train-0").touch()
        FolderLink(self.folder).send(Command("continue", source="ctl"))
        return process, children

    def stalls(self):
        return [event for event in self.events(Stacks) if event.stalled]

    def assert_goes_on(self):
        step = self.status.step
        self.wait_for(lambda status: status.step > step + 5 and not status.stalled)

    def wait_while_watched(self, seconds):
        """The watchdog beats at most once a second."""
        vitals = Vitals.of(self.folder, self.status)
        first = wait_for(vitals.note).beat
        wait_for(lambda: vitals.note().beat > first + seconds)


@pytest.fixture
def run(cli, service):
    return Run(cli)


def test_a_step_and_a_worker_hang_and_go_on_and_then_the_worker_crashes(run, cli, service, monkeypatch):
    process = run.start(SOON, "data.workers=1")
    run.wait_until_watched()
    (answer,) = Vitals.of(run.folder, run.status).ask(with_workers=False)
    assert [stack.who for stack in answer.stacks] == ["the trainer"]

    Path("hang-train-0").touch()
    run.wait_for_stall_at("hang")
    assert json.loads(cli.run("status", "run", "--json").stdout)["stalled"] is True
    assert " stalled " in cli.run("ls", ".").stdout
    refused = cli.run("ctl", "run", "save", code=1).stderr
    assert "is now stalled" in refused and stuck.line("hang") in refused
    wait_for(lambda: len([one for one in run.stalls() if stuck.line("hang") in str(one)]) > 1, "an update")
    alerts = [None, *(alert.text for alert in run.events(Alert) if alert.key == "stall")]
    began = alerts[-alerts[::-1].index(None)].removeprefix("stalled: ")
    wait_for(lambda: [message for message in service.messages if began in message["message"]])
    Path("hang-train-0").unlink()
    run.assert_goes_on()
    assert not run.status.stacks and "the stall is over" in run.log

    Path("freeze-train-0").touch()
    run.wait_for_stall_at("freeze")
    assert stuck.line("freeze") not in str(read_snapshot(run.folder).alerts), (
        "the trainer cannot have written this"
    )
    assert f"> {Path(stuck.__file__).parent}/{stuck.line('freeze')}" in cli.run("ctl", "run", "stack").stdout
    assert f"kill -9 {process.pid}" in cli.run("ctl", "run", "quit", code=1).stderr
    trace = Vitals.of(run.folder, run.status).trace(0)
    assert trace.read_text().count("in misbehave") <= 1, "each dump replaces the last"
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another-host")
        reader = FolderReader(run.folder)
        assert wait_for(lambda: (status := reader.status()) and reader.certain and status).stalled
    Path("freeze-train-0").unlink()
    run.assert_goes_on()

    Path("freeze-loading").touch()
    run.wait_for_stall_at("freeze", "loader worker 0 is at ")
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
    process, children = run.start_to_quit(how)
    assert process.wait(PATIENCE_SECONDS) == 75
    wait_until_gone(*children)

    status = run.status
    assert (status.state, status.exit_code, status.ended_by) == ("interrupted", 75, "stall")
    assert stuck.line(how) in status.reason and stuck.line(how) in run.log
    ((title, body),) = (
        (message["title"], message["message"]) for message in wait_for(lambda: service.messages)
    )
    assert title == "small: stalled" and f"{stuck.line(how)}, so it quits" in body

    Path(f"{how}-train-0").unlink()
    assert train("job.yaml", "train.steps=3", "notify.urls=[]", PAUSING, resume="run").status.stacks == []
    assert not list(run.path.glob(".watchdog*"))


def test_a_run_that_recovers_while_a_slow_service_is_told_goes_on(run, service, monkeypatch):
    monkeypatch.setenv("HOOK", f"{service.url}?rto=600")  # Apprise would give up after 4 seconds
    recovered = threading.Event()
    service.before_answering = lambda: recovered.wait(PATIENCE_SECONDS)
    process, children = run.start_to_quit("hang")
    Path("pause").touch()
    wait_for(next(filter(is_watchdog, children)).children, "the sender")
    Path("hang-train-0").unlink()
    Vitals.of(run.folder, run.wait_for(lambda status: status.state == "paused" and status.step == 2)).ask()
    recovered.set()
    wait_for(lambda: "so the run does not quit" in run.log or process.poll() is not None)
    assert process.poll() is None and run.status.state == "paused"


WAKES_AFTER_FIT = """
import os, threading, tui_trainer, yaml
seen = []
class Keeping:
    def step_end(self, run, applied):
        seen.append(run.model)
def weights():
    return [parameter.tolist() for parameter in seen[0].parameters()]
config = yaml.safe_load(open("job.yaml")) | {"callbacks": {"keeping": Keeping()}, "notify": {}}
result = tui_trainer.fit(config, "stall.after_minutes=0.08", "stall.action=quit", run_dir="run")
before, (engine,) = weights(), [thread for thread in threading.enumerate() if thread.name == "engine"]
os.remove("hang-train-step-2")
engine.join()
assert (result.state, result.step, len(seen), weights()) == ("interrupted", 1, 1, before)
"""


def test_an_engine_that_wakes_after_fit_has_returned_ends_and_changes_nothing(run, cli):
    Path("hang-train-step-2").touch()
    cli.run("-c", WAKES_AFTER_FIT, program=(sys.executable,))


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
    # A healthy step may be starved for longer than the limit, so it is the place of a stall that counts.
    trainers = [frame for stall in run.stalls() for frame in stall.stacks[0].frames]
    assert not [at for at in trainers if stuck.line("hang") in at or ("inbox.py" in at and "in wait" in at)]

    def passes_unnoticed(*suspended):
        run.assert_goes_on()
        before = len(run.stalls())
        for one in suspended:
            one.send_signal(signal.SIGSTOP)
        time.sleep(4)
        for one in suspended:
            one.send_signal(signal.SIGCONT)
        run.assert_goes_on()
        return len(run.stalls()) == before

    (watchdog,) = filter(is_watchdog, psutil.Process(process.pid).children())
    for suspended in ([process], [process, watchdog]):  # by Ctrl+Z, and by a scheduler
        assert any(passes_unnoticed(*suspended) for _ in range(5))  # if it counted, it would each time


@pytest.mark.parametrize("how", ["crash", "kill"])
def test_a_dead_run_tells_the_signal_its_last_stack_and_its_memory(run, cli, service, how):
    process = run.start()
    run.wait_until_watched()
    (watchdog,) = filter(is_watchdog, psutil.Process(process.pid).children())
    if how == "kill":
        Path("freeze-train-0").touch()  # so that the last pulse has another line
        wait_for(lambda: stuck.line("freeze") in str(Vitals.of(run.folder, run.status).ask()))
        process.kill()
    else:
        Path("crash-train-0").touch()
    number, line = (signal.SIGKILL, "freeze") if how == "kill" else (signal.SIGSEGV, "crash")
    assert process.wait(PATIENCE_SECONDS) == -number
    wait_until_gone(watchdog)

    (message,) = wait_for(lambda: service.messages)
    assert message["title"] == "small: lost"
    for words in (cli.run("status", "run").stdout, run.log, message["message"]):
        assert re.search(rf"{number.name}; it was last at {stuck.line(line)}(, .+ before)?; it held ", words)
    assert run.status.stacks[0].line.endswith(stuck.line(line))
    Removal(run.path).carry_out()
    assert not run.path.exists()


@pytest.mark.parametrize(("how", "code"), [("crash", 128 + signal.SIGSEGV), ("freeze", 75)])
def test_a_death_under_the_dashboard_leaves_the_terminal_as_it_was_and_says_why(run, cli, how, code):
    terminal = Terminal(cli, columns=250)
    Path("pause").touch()
    terminal.press("ulimit -c 0\n")
    quits = ["stall.after_minutes=0.08", "stall.action=quit"] if how == "freeze" else []
    terminal.run("job.yaml", "--run-dir", "run", "notify.urls=[]", PAUSING, *quits)
    try:
        terminal.wait_for(r"\A paused ")
        Path(f"{how}-train-0").touch()
        terminal.press("p")
        assert terminal.exit_code() == code
        terminal.assert_restored()
        assert stuck.line(how) in terminal.text
    finally:
        terminal.hang_up()


def test_one_of_two_ranks_hangs_and_then_crashes(run, cli):
    process = run.start(SOON, "devices=2")
    run.wait_until_watched()
    Path("freeze-train-1").touch()
    run.wait_for_stall_at("freeze", "rank 1 is at ")
    first, _, second = cli.run("ctl", "run", "stack").stdout.partition("rank 1:\n")
    assert "rank 0:\n" in first and stuck.line("freeze") not in first and stuck.line("freeze") in second

    everyone = psutil.Process(process.pid).children(recursive=True)
    Path("crash-train-1").touch()
    Path("freeze-train-1").unlink()
    assert process.wait(PATIENCE_SECONDS) == 1
    assert f"rank 1 crashed with SIGSEGV; it was last at {stuck.line('crash')}; it held" in run.status.reason
    wait_until_gone(*everyone)


def test_a_sweep_shows_its_stalled_trial_and_sends_one_message_at_its_end(run, cli, service):
    words = "job.yaml", "optimizer.lr=0.1,0.01", "train.steps=12", SOON, "--run-dir", "run"
    Path("hang-train-step-9").touch()
    process = cli.start("sweep", *words)
    status = run.wait_for(lambda status: stuck.line("hang") in str(status.alerts))
    assert status.stalled and stuck.line("hang") in cli.run("ctl", "run", "stack").stdout
    assert "send this to a trial" in cli.run("ctl", "run", "profile", code=1).stderr
    Path("hang-train-step-9").unlink()
    assert process.wait(PATIENCE_SECONDS) == 0
    wait_for(lambda: {"small: stalled", "small: finished"} <= {one["title"] for one in service.messages})
    assert [one["title"] for one in service.messages if one["type"] != "warning"] == ["small: finished"]
