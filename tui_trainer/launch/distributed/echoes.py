"""Tells a rank's own error from the echo of another's: a collective that broke."""

import re

_OF_TRANSPORT = re.compile(
    r"gloo.transport|caused pair closure|NCCL communicator was aborted|ncclRemoteError"
)
_OF_TORCH = ("DistNetworkError", "DistStoreError")


class RankGone(Exception):
    """This rank stopped waiting for the others, since one of them has failed."""


def is_echo(error: BaseException) -> bool:
    if isinstance(error, RankGone) or type(error).__name__ in _OF_TORCH:
        return True
    return isinstance(error, RuntimeError) and bool(_OF_TRANSPORT.search(str(error)))


def is_time_out(words: str) -> bool:
    return bool(re.search(r"timed out|timeout", words, re.IGNORECASE))
