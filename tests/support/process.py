"""The installed command, in processes of its own."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tui_trainer.run.folder import RunFolder
from tui_trainer.run.status import read_snapshot

COMMAND = str(Path(sys.executable).with_name("tui-trainer"))
PATIENCE_SECONDS = 120


def wait_for(condition, what="the condition", seconds=PATIENCE_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def wait_for_status(run_dir, condition):
    def fitting():
        status = read_snapshot(RunFolder(Path(run_dir)))
        return status if status is not None and condition(status) else None

    return wait_for(fitting, f"a status in {run_dir}")


def is_watchdog(process):
    return any(word.endswith(".watchdog.process") for word in process.cmdline())


class Commands:
    def __init__(self, directory):
        self._directory = directory
        self._started = []

    def run(self, *words, code=0, **options):
        """Runs it to its end and checks the exit code, unless that is None."""
        process = self.start(*words, **options)
        stdout, stderr = process.communicate(timeout=PATIENCE_SECONDS)
        assert code in (None, process.returncode), f"exit code {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def start(self, *words, program=(COMMAND,), **options):
        """In a process group of its own."""
        defaults = {
            "cwd": self._directory,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "encoding": "utf-8",
            "start_new_session": True,
        }
        process = subprocess.Popen([*program, *map(str, words)], **defaults | options)
        self.adopt(process.pid)
        return process

    def adopt(self, pid):
        """For a process that a command left running, as `--detach` does."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._started.append(psutil.Process(pid))

    def end_all(self):
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
