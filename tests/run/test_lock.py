import errno
import fcntl
import os

from tests.run.tools import locked
from tests.support.training import small_job, train
from tui_trainer.run.lock import is_locked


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
