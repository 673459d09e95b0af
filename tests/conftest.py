import importlib
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.process import Commands
from tests.support.service import Service

# Two tests run side by side, and results are bit-identical only at equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TORCHELASTIC_")) or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
            monkeypatch.delenv(name)


@pytest.fixture
def cli(tmp_path):
    """The installed command. Whatever it started is ended with the test."""
    commands = Commands(tmp_path)
    yield commands
    commands.end_all()


@pytest.fixture
def service(monkeypatch):
    """It takes the messages that go to `${env:HOOK}`."""
    with Service() as service:
        monkeypatch.setenv("HOOK", service.url)
        yield service


def pytest_addoption(parser):
    parser.addoption("--device", help="run tests/device on this one: standin, cuda, ...")


def pytest_configure(config):
    if config.getoption("--device") == "standin":
        importlib.import_module("tests.device.standin")


def pytest_ignore_collect(collection_path, config):
    return (
        collection_path == Path(__file__).with_name("device") and not config.getoption("--device")
    ) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
