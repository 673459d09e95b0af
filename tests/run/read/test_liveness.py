import os
from types import SimpleNamespace

import pytest

from tests.run.tools import beat, locked
from tui_trainer.run.lock import FileLock
from tui_trainer.run.read import liveness


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(liveness, "time", clock)
    return clock


def test_on_this_host_the_lock_decides_and_never_the_process_id(folder):
    beat(folder, pid=2**31 - 1)
    with locked(folder):
        assert liveness.read_status(folder).state == "running"
        assert not FileLock(folder.lock_file).acquire(0)
    beat(folder, pid=os.getpid())
    assert liveness.read_status(folder).state == "lost"


@pytest.mark.parametrize("its_clock", [0.0, 4e9])
@pytest.mark.parametrize("where", [{"host": "elsewhere"}, {"locked": False}])
def test_a_remote_run_is_lost_when_its_heartbeat_stops(folder, clock, its_clock, where):
    watcher = liveness.FolderReader(folder)
    for heartbeat in range(5):
        beat(folder, heartbeat=heartbeat, updated=its_clock, **where)
        assert watcher.status().state == "running"
        clock.now += 4
    assert watcher.status().state == "running"
    clock.now += 2
    assert watcher.status().state == "lost"
    assert liveness.read_status(folder).state == "lost"
    beat(folder, heartbeat=5, updated=its_clock, **where)
    assert watcher.status().state == "running"
