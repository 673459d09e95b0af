"""Ties a process's life to its parent's, where the system can."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent(tied: bool) -> None:
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if tied else 0)
        if tied and os.getppid() != parent:
            os._exit(1)
