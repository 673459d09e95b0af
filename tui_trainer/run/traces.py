"""Has `faulthandler` write a process's stack into the run folder: on a crash, and when its watchdog asks.

It works from a signal handler in C, and so needs neither the GIL nor a sound interpreter.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

DUMP_SIGNAL = signal.SIGURG  # a process without a handler ignores it

_sigaction = ctypes.CDLL(None).sigaction
_taken = threading.Lock()  # a process has only one `faulthandler`
_file: Callable[[], Path] | None = None
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def tracing(file: Callable[[], Path]) -> Iterator[int | None]:
    """Gives the file's descriptor, or None if another launch in this process came first."""
    global _file
    if not _taken.acquire(blocking=False):
        yield None
        return
    try:
        descriptor, _file = _write_to(file(), all_threads=True), file
        if _segfault_handler() is None:  # a JVM, for one, handles many of them in a healthy run
            _catch_crashes(descriptor, all_threads=True)
        yield descriptor
    finally:
        _stop()
        _taken.release()


def file_for_workers() -> Path | None:
    return None if (file := _file) is None else file()


def trace_worker(file: Path, worker: int) -> None:
    """In a loader worker. It may be asked while it runs, and then only the thread that answers is still."""
    with contextlib.suppress(OSError):
        descriptor = _write_to(file.with_name(f"{file.name}-{worker}-{os.getpid()}"), all_threads=False)
        _catch_crashes(descriptor, all_threads=False)  # torch has just replaced any handler by its own


def _write_to(file: Path, *, all_threads: bool) -> int:
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    _undo.callback(os.close, descriptor)
    faulthandler.register(DUMP_SIGNAL, descriptor, all_threads, chain=True)
    _undo.callback(faulthandler.unregister, DUMP_SIGNAL)
    return descriptor


def _catch_crashes(descriptor: int, *, all_threads: bool) -> None:
    if not faulthandler.is_enabled():  # someone else's could not be put back, as its file is unknown
        faulthandler.enable(descriptor, all_threads)
        _undo.callback(_stop_catching, _segfault_handler())


def _stop_catching(ours: int | None) -> None:
    """To disable it would remove a later handler too, which may also pass true crashes on to ours."""
    if _segfault_handler() == ours:
        faulthandler.disable()
    elif faulthandler.is_enabled():
        faulthandler.enable(2)  # which changes only the file


def _segfault_handler() -> int | None:
    """Its address, or None for the default. `signal.getsignal` knows of none that native code has set."""
    action = (ctypes.c_void_p * 64)()  # room for any `struct sigaction`, which begins with the handler
    _sigaction(signal.SIGSEGV, None, action)
    handler: int | None = action[0]
    return handler


def _stop() -> None:
    global _file
    _file = None
    _undo.close()


os.register_at_fork(after_in_child=_stop)  # a child's crash is not its parent's
