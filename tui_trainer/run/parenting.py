"""Ties a process's life to its parent's, where the system can."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent(tied: bool, parent: int | None = None) -> None:
    """Given the `parent`'s id, it also notices one that has died already."""
    if sys.platform == "linux":
        parent = parent or os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if tied else 0)
        if tied and os.getppid() != parent:
            os._exit(1)
