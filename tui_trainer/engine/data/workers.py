"""Loader workers that only the trainer ends: a signal to the process group must leave it time to save."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.util  # its exit hook must be registered before ours, so that it runs later
import signal
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tui_trainer.run.parenting import die_with_parent

_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_RESET = (signal.SIGCONT, signal.SIGTSTP, signal.SIGWINCH)  # the dashboard's handlers would kill a worker

_started: weakref.WeakSet[Any] = weakref.WeakSet()


def prepare_worker(_: int) -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    for number in _RESET:
        signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED + _RESET)
    trainer = multiprocessing.parent_process()
    is_its_child = trainer is not None and multiprocessing.get_start_method() != "forkserver"
    # Elsewhere than on Linux, torch's own watch ends an orphan within seconds.
    die_with_parent(True, trainer.pid if trainer and is_its_child else None)


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """Workers inherit the mask, so that no signal reaches one before `prepare_worker` has run."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED + _RESET)
    others = set(multiprocessing.active_children())
    try:
        return iter(loader)
    finally:
        _started.update(set(multiprocessing.active_children()) - others)  # also if we were interrupted
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def stop(iterator: object) -> None:
    """Torch would wait five seconds for each busy worker, and then send a SIGTERM that it ignores."""
    workers = getattr(iterator, "_workers", ())
    for worker in workers:
        worker.join = _brief_join(worker)
    if workers:
        with contextlib.suppress(RuntimeError, OSError):
            iterator._shutdown_workers()  # type: ignore[attr-defined]


@atexit.register
def _kill_the_rest() -> None:
    """After a step that hung, `multiprocessing` would send a SIGTERM and then wait for ever."""
    for worker in _started.intersection(multiprocessing.active_children()):
        worker.kill()


def _brief_join(worker: Any) -> Any:
    join = worker.join

    def brief(timeout: float | None = None) -> None:
        join(0.5)
        if worker.is_alive():
            worker.kill()
            join()

    return brief
