import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.training import small_job, train


class Announcing:
    def __init__(self):
        self.trains = threading.Event()

    def step_end(self, run, applied):
        self.trains.set()
        time.sleep(0.01)


@pytest.mark.slow
def test_ctl_waits_for_the_profile_and_prints_it(command):
    job = small_job(callbacks={"it": (callback := Announcing())}, train={"epochs": 2000})
    with ThreadPoolExecutor() as pool:
        training = pool.submit(train, job, run_dir="run", code=75)
        assert callback.trains.wait(120)
        try:
            head, first, *_, last = command("ctl", "run", "profile", 3).stdout.splitlines()
        finally:
            command("ctl", "run", "quit")
        training.result()
    assert "operation, by its own CPU time" in head and "%" in first
    assert Path(last.removeprefix("profiled 3 steps; the trace is ")).is_file()
