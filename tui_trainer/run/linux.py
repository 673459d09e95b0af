"""All that only Linux has. Each function says what happens on another system."""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import socket
import struct
import sys
import uuid
from collections.abc import Container, Iterator
from pathlib import Path

IS_LINUX = sys.platform == "linux"

_PR_SET_PDEATHSIG = 1
_SIGEV_THREAD = 2
_OWN_GROUP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


def die_with_parent(tied: bool, parent: int | None = None) -> None:
    """Given the `parent`'s id, it also notices one that has died already.

    Elsewhere it does nothing: a loader worker and a rank notice by themselves, within seconds.
    """
    if IS_LINUX:
        parent = parent or os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if tied else 0)
        if tied and os.getppid() != parent:
            os._exit(1)


def path_of(descriptor: int) -> Path | None:
    """Where an open file is now. Elsewhere that is unknown."""
    return Path(f"/proc/self/fd/{descriptor}").readlink() if IS_LINUX else None


def granted_cores(count: int) -> Container[int]:
    """A scheduler often grants a few of many. Elsewhere all count."""
    return os.sched_getaffinity(0) if IS_LINUX else range(count)


def granted_memory(used: int, total: int) -> tuple[int, int]:
    """The host's figures, or those of a control group with a lower limit, at which we would be killed."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        own = Path(_OWN_GROUP.read_text().rpartition("0::/")[2].strip())
        for group in (_GROUPS / path for path in (own, *own.parents)):
            limit = (group / "memory.max").read_text().strip() if (group / "memory.max").exists() else ""
            if limit.isdecimal() and int(limit) < total:
                parts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                used = int((group / "memory.current").read_text()) - int(parts["inactive_file"])
                total = int(limit)
    return used, total


def own_peak() -> int:
    """Of resident memory, from that of the process that started this one on. macOS counts it in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_kills() -> int:
    """How many processes were killed for memory: in our control group, or else on the host. Elsewhere 0."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        events = _GROUPS / _OWN_GROUP.read_text().rpartition("0::/")[2].strip() / "memory.events"
        lines = (events if events.exists() else Path("/proc/vmstat")).read_text().splitlines()
        return int(dict(line.split() for line in lines)["oom_kill"])
    return 0


@contextlib.contextmanager
def tripwire(exit_code: int) -> Iterator[int | None]:
    """A descriptor with which another process can `trip` this one into exiting, whoever has the GIL.

    No signal can choose an exit code. But a message queue can have the C library call a function with a
    number, on a new thread, and that function is `_exit`. Elsewhere it gives None.
    """
    queue = -1
    with contextlib.suppress(OSError, AttributeError):
        library, name = ctypes.CDLL("librt.so.1"), f"/tui-trainer-{uuid.uuid4().hex}".encode()
        one_byte = struct.pack("8l", 0, 1, 1, 0, 0, 0, 0, 0)
        queue = library.mq_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, one_byte)
        library.mq_unlink(name)
    if queue < 0:
        yield None
        return
    try:
        function = ctypes.cast(ctypes.CDLL(None)._exit, ctypes.c_void_p).value
        event = struct.pack("PiiP", exit_code, 0, _SIGEV_THREAD, function).ljust(64, b"\0")
        yield queue if library.mq_notify(queue, event) == 0 else None
    finally:
        os.close(queue)


def trip(wire: int) -> None:
    ctypes.CDLL("librt.so.1").mq_send(wire, b".", 1, 0)


def widen_pipe(descriptor: int, size: int) -> None:
    """Elsewhere, or beyond the user's quota, it keeps the system's size."""
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)


def give_up_on_silence(connection: socket.socket) -> None:
    """After 30 s: a machine that loses power closes nothing. Elsewhere it takes the system's own time."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
