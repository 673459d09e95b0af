"""Keeps torch's CPU threads for the engine alone."""

import contextlib
import ctypes

_SOFT_PAUSE = 1


def release_own_threads() -> None:
    """For any other thread that has computed with torch. Its pool comes back when it next needs one.

    Each such thread has an OpenMP pool of its own. Once the pools add up to more than the cores, their
    threads sleep between operations instead of spinning, which costs a small model a quarter of its speed.
    """
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_SOFT_PAUSE)
