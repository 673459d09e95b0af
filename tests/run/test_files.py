import errno
import fcntl
import os
from pathlib import Path

import pytest

from tests.run.tools import locked
from tests.support.training import small_job, train
from tui_trainer.run.files import is_locked, link_whole, replacing


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "full")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_link_is_relative_or_else_a_copy(tmp_path, monkeypatch):
    def no_links(*_):
        raise OSError(errno.EPERM, "no links here")

    (target := tmp_path / "step.pt").write_text("weights")
    link_whole(tmp_path / "last.pt", target)
    assert (tmp_path / "last.pt").readlink() == Path("step.pt")
    monkeypatch.setattr(Path, "symlink_to", no_links)
    link_whole(tmp_path / "best.pt", target)
    assert (tmp_path / "best.pt").read_text() == "weights"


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
