import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.run.tools import beat, locked
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command
from tui_trainer.run.files import FileLock
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read import reader
from tui_trainer.run.read.reader import FolderLink


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(reader, "time", clock)
    return clock


def test_on_this_host_the_lock_decides_and_never_the_process_id(folder):
    beat(folder, pid=2**31 - 1)
    with locked(folder):
        assert reader.read_status(folder).state == "running"
        assert not FileLock(folder.lock_file).acquire(0)
    beat(folder, pid=os.getpid())
    assert reader.read_status(folder).state == "lost"


@pytest.mark.parametrize("its_clock", [0.0, 4e9])
@pytest.mark.parametrize("where", [{"host": "elsewhere"}, {"locked": False}])
def test_a_remote_run_is_lost_when_its_heartbeat_stops(folder, clock, its_clock, where):
    watcher = reader.FolderReader(folder)
    for heartbeat in range(5):
        beat(folder, heartbeat=heartbeat, updated=its_clock, **where)
        assert watcher.status().state == "running"
        clock.now += 4
    assert watcher.status().state == "running"
    clock.now += 2
    assert watcher.status().state == "lost"
    assert reader.read_status(folder).state == "lost"
    beat(folder, heartbeat=5, updated=its_clock, **where)
    assert watcher.status().state == "running"


NOBODY = 65534


def test_a_read_only_link_and_a_link_to_an_ended_run_send_nothing(folder):
    beat(folder)
    with locked(folder), pytest.raises(Refusal, match="read-only"):
        FolderLink(folder, read_only=True).send(Command("save"))
    with pytest.raises(Refusal, match="its state is lost"):
        FolderLink(folder).send(Command("save"))
    assert not list(folder.path.glob(".command-*"))


def test_who_may_only_read_the_folder_can_watch_but_not_steer(folder, tmp_path):
    beat(folder)
    with locked(folder), contextlib.ExitStack() as undo:
        tmp_path.chmod(0o755)
        folder.path.chmod(0o555)
        undo.callback(folder.path.chmod, 0o755)
        if os.geteuid() == 0:  # who may write anywhere
            os.seteuid(NOBODY)
            undo.callback(os.seteuid, 0)
        link = FolderLink(RunFolder(Path("run")))
        assert link.status().state == "running"
        with pytest.raises(Refusal, match="cannot steer run, as we cannot write to it"):
            link.send(Command("save"))
