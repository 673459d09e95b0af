"""A run without an engine."""

import contextlib
import os
import socket

from tui_trainer.run.events import Launched
from tui_trainer.run.files import FileLock
from tui_trainer.run.outcome import finished
from tui_trainer.run.status import Status, write_status
from tui_trainer.run.write.writer import RunWriter


def launched(format=1):
    return Launched(
        format=format, launch="a", config={}, config_text="", command=[], host="", pid=1, versions={}
    )


def begin(folder):
    lock = FileLock(folder.lock_file)
    lock.acquire(0)
    recorder = RunWriter(folder, lock, "run")
    recorder.emit(launched())
    recorder.start()
    recorder.open_journal()
    return recorder


def end(recorder):
    recorder.end(finished("limit", "done"))
    recorder.folder.release()


def beat(folder, **fields):
    fields = {"state": "running", "launch": "a", "host": socket.gethostname(), "pid": os.getpid()} | fields
    write_status(folder, Status(**fields))


@contextlib.contextmanager
def locked(folder):
    lock = FileLock(folder.lock_file)
    assert lock.acquire(0)
    try:
        yield
    finally:
        lock.release()
