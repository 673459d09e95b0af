"""The job that the faults befall. It goes on until it is ended."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from tests.support.process import wait_for, wait_for_status
from tests.support.training import Trained, assert_identical, small_job, train, write_config

TRAPPED = Path(__file__).with_name("trapped.py")
RUN = "runs/small/001"


class Job(Trained):
    def __init__(self, cli):
        super().__init__(RUN)
        self._cli = cli
        config = small_job(
            step=f"{TRAPPED}:step", callbacks={"traps": f"{TRAPPED}:Traps"}, train={"steps": 10**6}
        )
        config["data"]["collate"] = f"{TRAPPED}:collate"
        write_config(config)
        Path("slowly").touch()

    def start(self, *words, **options):
        """Headless, and returns once it trains."""
        process = self._cli.start("job.yaml", *words, **options)
        self.wait_until_training(process.pid)
        return process

    def wait_until_training(self, pid=None):
        """Returns its process."""

        def trains(status):
            is_meant = pid in (None, status.pid)
            assert status.live or not is_meant or pid is None, status.reason
            return is_meant and status.state == "running" and status.step >= 8

        pid = wait_for_status(RUN, trains).pid
        self._cli.adopt(pid)
        return psutil.Process(pid)

    def wait_for(self, condition):
        return wait_for_status(RUN, condition)

    def assert_goes_on(self, steps=15):
        before = self.status
        self.wait_for(lambda now: not now.live or now.step >= before.step + steps)
        assert (self.status.state, self.status.launch) == ("running", before.launch)

    def hold(self, place):
        Path(f"hold-{place}").touch()
        wait_for(Path(f"held-{place}").exists, f"the run to reach {place}")

    def release(self, place):
        Path(f"hold-{place}").unlink()
        Path(f"held-{place}").unlink()

    def do(self, place, code):
        Path("order").write_text(code)
        Path("order").rename(f"do-{place}")

    def assert_saved_where_it_left(self):
        assert self.status.state == "interrupted"
        assert self.checkpoint()["step"] == self.status.step == max(self.values("train/loss"), default=0)

    def assert_continues_exactly(self):
        Path("slowly").unlink(missing_ok=True)
        limit = f"train.steps={max(self.folder.checkpoint_steps()) + 9}"
        assert_identical(train("job.yaml", limit, run_dir=RUN), train("job.yaml", limit, run_dir="unbroken"))


def is_gone(process):
    try:
        # The first thread is a zombie while the others are still ending, and they hold the files.
        return not process.is_running() or (process.status(), process.num_threads()) == ("zombie", 1)
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(*processes):
    wait_for(lambda: all(map(is_gone, processes)), "the processes to end")


def group_of(pid):
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            members += [process] * (os.getpgid(process.pid) == pid)
    return members


def assert_no_thread_spins(job, process):
    """The job sleeps through most of each step, so a thread that spins would be busy for far longer."""
    began, used = time.monotonic(), sum(process.cpu_times()[:2])
    job.assert_goes_on(steps=50)
    assert sum(process.cpu_times()[:2]) - used < 0.5 * (time.monotonic() - began)
