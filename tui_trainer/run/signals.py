"""Signal handlers that a forked child does not inherit.

A pool that the user's code forks ends its workers with SIGTERM, and would wait for ever if they had ours.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Handler = Callable[[int, Any], object]

TO_THE_RUN = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
TO_A_SCRIPT = (signal.SIGQUIT, signal.SIGUSR2)  # besides those, if it is watched
TO_THE_DASHBOARD = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)  # Textual handles these
# Sent to a whole job, these leave the run alive, which then still needs its children.
_SURVIVED = (signal.SIGUSR1, signal.SIGHUP)

_for_children: dict[int, Any] = {}
_masks: dict[int, set[int | signal.Signals]] = {}  # by the thread that is forking


def handle(numbers: Iterable[int], handler: Handler | None) -> Callable[[], None]:
    """None is for signals that a library is about to handle. Returns the function that undoes it."""
    previous = {number: signal.getsignal(number) for number in numbers}
    added = previous.keys() - _for_children.keys()
    for number in added:
        is_fatal = number in _SURVIVED and previous[number] == signal.SIG_DFL
        _for_children[number] = signal.SIG_IGN if is_fatal else previous[number] or signal.SIG_DFL
    for number in previous if handler is not None else ():
        signal.signal(number, handler)

    def undo() -> None:
        for number, earlier in previous.items():
            if signal.getsignal(number) != earlier:
                signal.signal(number, earlier or signal.SIG_DFL)  # None is a handler from C code
        for number in added:
            _for_children.pop(number, None)

    return undo


@contextlib.contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """In this thread, and in a process that it starts meanwhile until that unblocks them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _block() -> None:
    """A signal that reached the child before its handlers were reset would be lost."""
    _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, list(_for_children))


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop(threading.get_ident()))


def _reset() -> None:
    while _for_children:
        signal.signal(*_for_children.popitem())
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset)
