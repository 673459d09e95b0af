"""Commands, and telling a live run from a lost one."""

import contextlib
import errno
import fcntl
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.training import small_job, train
from tui_trainer.errors import Refusal
from tui_trainer.run import mailbox
from tui_trainer.run.commands import Command, parse_command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.lock import FileLock, is_locked
from tui_trainer.run.read import liveness
from tui_trainer.run.read.link import FolderLink
from tui_trainer.run.status import Status, encode_status, write_status

NOBODY = 65534


def beat(folder, **fields):
    fields = {"state": "running", "launch": "a", "host": socket.gethostname(), "pid": os.getpid()} | fields
    write_status(folder, encode_status(Status(**fields)))


@contextlib.contextmanager
def locked(folder):
    lock = FileLock(folder.lock_file)
    assert lock.acquire(0)
    try:
        yield
    finally:
        lock.release()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(liveness, "time", clock)
    return clock


@pytest.mark.parametrize(
    "words",
    [
        "",
        "exec",
        "save now",
        "lr",
        "lr fast",
        "lr 0",
        "lr -1",
        "lr nanx",
        "lr inf",
        "rewind -1",
        "set",
        "set a",
    ],
)
def test_a_command_of_the_wrong_form_is_refused(words):
    with pytest.raises(Refusal):
        parse_command(words.split(), "ctl")


def test_commands_arrive_once_and_in_order(folder):
    commands = [Command("lr", (f"{number}x",)) for number in range(1, 30)]
    for command in commands:
        mailbox.post(folder, "a", command)
    assert mailbox.collect(folder, "a") == commands
    assert mailbox.collect(folder, "a") == []


def test_a_command_is_either_taken_or_withdrawn(folder):
    letters = {(command := Command("save")).id: mailbox.post(folder, "a", command) for _ in range(200)}
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(mailbox.collect, folder, "a")
        withdrawn = [key for key, letter in reversed(letters.items()) if mailbox.withdraw(letter)]
    assert sorted(withdrawn + [command.id for command in taking.result()]) == sorted(letters)


def test_commands_for_another_launch_and_garbage_are_thrown_away(folder):
    mailbox.post(folder, "earlier", Command("quit"))
    mailbox.post(folder, "a", Command("save")).write_text('{"action": "import os"}')
    mailbox.post(folder, "a", Command("save")).write_bytes(b"\xff")
    assert mailbox.collect(folder, "a") == []
    assert [path.name for path in folder.path.iterdir()] == ["run.json"]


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
    watcher = liveness.Watch(folder)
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


def test_a_child_process_does_not_keep_the_lock(folder):
    (ready, ready_in), (done, done_in) = os.pipe(), os.pipe()
    with locked(folder):
        if (child := os.fork()) == 0:
            os.write(ready_in, b".")
            os.read(done, 1)
            os._exit(0)
        os.read(ready, 1)
        still_ours = is_locked(folder.lock_file)
    kept = is_locked(folder.lock_file)
    os.write(done_in, b".")
    os.waitpid(child, 0)
    assert (still_ours, kept) == (True, False)


def test_a_file_system_without_locks_gets_a_warning(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert "WARNING this file system has no locks" in train(small_job(), "train.epochs=1").log
