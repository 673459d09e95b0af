import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tui_trainer
from tests.engine.delays import Dawdling
from tests.support.process import PATIENCE_SECONDS, wait_for_status
from tests.support.training import small_job, train
from tui_trainer.cli import ctl


@contextlib.contextmanager
def training(command, callback):
    job = small_job(callbacks={"it": callback}, train={"epochs": 10**6})
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(train, job, run_dir="run", code=75)
        wait_for_status("run", lambda status: status.step)
        try:
            yield
        finally:
            command("ctl", "run", "quit")
        launch.result()


@pytest.mark.slow
def test_ctl_waits_for_the_profile_and_prints_it(command):
    with training(command, Dawdling(0.01)):
        head, first, *_, last = command("ctl", "run", "profile", 3).stdout.splitlines()
    assert "operation, by its own CPU time" in head and "%" in first
    assert Path(last.removeprefix("profiled 3 steps; the trace is ")).is_file()


class Holding:
    """Holds up the first evaluation."""

    def __init__(self):
        self.released = threading.Event()

    def after_batch(self, run, batch, result, context):
        assert context.training or self.released.wait(PATIENCE_SECONDS)


@pytest.mark.slow
def test_ctl_says_why_it_still_waits_and_then_gives_the_answer(command, monkeypatch):
    holding, said = Holding(), []

    def hear(words):
        said.append(words)
        if len(said) == 2:
            holding.released.set()

    monkeypatch.setattr(ctl, "_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(ctl, "complain", hear)
    with training(command, holding):
        wait_for_status("run", lambda status: status.activity == "evaluating")
        assert command("ctl", "run", "save").stdout.startswith("saved step-")
    why = "the run is running (evaluating). See where with: tui-trainer ctl run stack"
    assert [re.sub(r"^still waiting after .+?: ", "", words) for words in said[:2]] == [why] * 2


def test_a_watched_script_has_neither_a_profile_nor_a_stack(command):
    optimizer = torch.optim.SGD([weight := torch.ones((), requires_grad=True)], 0.1)
    with tui_trainer.watch(run_dir="run"):
        weight.square().backward()
        optimizer.step()
        wait_for_status("run", lambda status: status.live and status.watched)
        assert "only the script can run torch's profiler" in command("ctl", "run", "profile", code=1).stderr
        assert "is a watched script" in command("ctl", "run", "stack", code=1).stderr
