"""glibc's allocator, which keeps freed blocks of up to 32 MB for itself. Others are left as they are."""

import contextlib
import ctypes
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_SMALL, _USUAL = 128 << 10, 32 << 20


@contextlib.contextmanager
def giving_memory_back() -> Iterator[None]:
    """Gathering layer after layer on a CPU leaves so many holes that shards would save no memory at all."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    mallopt(_MMAP_THRESHOLD, _SMALL)
    try:
        yield
    finally:  # where glibc's own rule, which cannot be switched on again, ends up
        mallopt(_MMAP_THRESHOLD, _USUAL)
        mallopt(_TRIM_THRESHOLD, 2 * _USUAL)
