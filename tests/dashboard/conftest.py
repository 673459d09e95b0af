import pytest

from tests.dashboard.fakes import FakeRun


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    """An empty working directory, and the same kind of terminal everywhere."""
    monkeypatch.setattr("textual._wait.SLEEP_GRANULARITY", 0.002)  # the pilot's pause after each key
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("COLORTERM", raising=False)
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture
def run(tmp_path):
    return FakeRun(tmp_path / "runs/digits/001").start().train(3)
