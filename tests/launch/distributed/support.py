"""Jobs for several ranks, and followers that stay for many launches."""

import json
import os
import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import psutil
import torch

from tests.support import training
from tests.support.process import Commands, wait_for
from tui_trainer.launch.distributed import launcher, leader
from tui_trainer.launch.distributed.connection import Shutdown
from tui_trainer.launch.resolve.choosing import Request
from tui_trainer.run.placement import Placement

PARTS = Path(__file__).with_name("parts.py")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def part(name, **arguments):
    return {"_target_": f"{PARTS}:{name}", **arguments}


def plain_job(batch_size=4, train=None, val=None, **keys):
    """Without randomness in the step, so that the number of ranks does not matter."""
    data = {"train": train or part("numbered"), "val": val or part("numbered", count=9)}
    optimizer = {"_target_": "SGD", "lr": 0.1, "momentum": 0.9}  # Adam would hide a wrong scale
    job = training.small_job(model=training.part("net"), optimizer=optimizer)
    return job | {"data": data | {"batch_size": batch_size}} | keys


def endless_job(directory, **callbacks):
    callbacks |= {"witness": part("Witness", directory=str(directory)), "slow": part("Slow")}
    return training.small_job(callbacks=callbacks, checkpoint={"keep": None}) | {"train": {"epochs": 100_000}}


def notes(directory, rank):
    path = Path(directory, f"rank-{rank}.jsonl")
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def assert_alike(one, other):
    """Within 1e-5, in the final weights and in every figure."""
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=1e-5)
    figures = [{(row.step, row.name): row.value for row in run.history()} for run in (one, other)]
    torch.testing.assert_close(*figures, rtol=0, atol=1e-5, equal_nan=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def followers_of(pid):
    def is_follower(child):
        try:
            return "tui_trainer.launch.distributed.follower" in child.cmdline()
        except psutil.NoSuchProcess:  # what an earlier test ended, and has not waited for
            return False

    return list(filter(is_follower, psutil.Process(pid).children()))


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, processes)), "the ranks to end")


class Team:
    """The test's process is rank 0, and the others are real ones. They load torch only once."""

    def __init__(self, size, directory):
        self._size, self._commands = size, Commands(directory)
        self._peers = self._thread = None
        self._leave = threading.Event()

    def train(self, *arguments, **options):
        if self._peers is None or self._peers.is_broken:
            self.close()
            self._assemble()
        with mock.patch.object(leader.Peers, "of_launcher", self._peers):
            return training.train(*arguments, **options)

    def close(self):
        if self._thread is not None:
            self._leave.set()
            self._thread.join()
            self._leave.clear()
        self._commands.end_all()
        self._peers = self._thread = None

    def _assemble(self):
        port = free_port()
        for rank in range(1, self._size):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self._size, "MASTER_PORT": port}
            env = os.environ | {name: str(value) for name, value in variables.items()}
            self._commands.start(env=env | {"MASTER_ADDR": "127.0.0.1"}, stdout=None, stderr=None)

        def hold():
            peers, leader.Peers.of_launcher = (
                leader.Peers.of_launcher,
                None,
            )  # other launches in this process are on their own
            self._peers = peers
            self._leave.wait()
            return Shutdown(0)

        arguments = (Placement(0, self._size, 0, port=port), Request(), hold)
        self._thread = threading.Thread(
            target=launcher.take_part, args=arguments, kwargs={"restore_signals": True}, daemon=True
        )
        self._thread.start()
        wait_for(lambda: self._peers, "the ranks to meet")
