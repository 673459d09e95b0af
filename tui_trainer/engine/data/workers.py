"""Loader workers that only the trainer ends: a signal to the process group must leave it time to save.

All that the trainer knows of the inside of torch's `DataLoader` is in this file.
"""

import atexit
import copy
import functools
import multiprocessing
import multiprocessing.util  # its exit hook must be registered before ours, so that it runs later
import operator
import pickle
import signal
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from multiprocessing import connection, resource_tracker
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tui_trainer.errors import Refusal
from tui_trainer.run import linux, signals, traces

_GRACE_SECONDS = 0.5
_DYING_SECONDS = 5.0

_started: weakref.WeakSet[Any] = weakref.WeakSet()


class Batches:
    """One pass over a loader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._has_indexes = not isinstance(loader.dataset, IterableDataset)
        self._iterator: Any = _start_workers(loader) if loader.num_workers else iter(loader)

    def __next__(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration as stop:
            # Torch lets one through that was raised while fetching, here or in a worker.
            if self._has_indexes and _is_the_users(stop):
                raise RuntimeError("the data set raised StopIteration") from stop
            raise
        except RuntimeError as error:
            if any(worker.exitcode == -signal.SIGKILL for worker in getattr(self._iterator, "_workers", ())):
                error.args = (f"{error}: killed by SIGKILL, perhaps for lack of memory",)
            raise
        except (OSError, EOFError) as error:
            # A worker that dies while it hands over a batch breaks the connection before torch sees it dead.
            workers = {worker.sentinel: worker.pid for worker in getattr(self._iterator, "_workers", ())}
            if workers and not _is_the_users(error) and (dead := connection.wait(workers, _DYING_SECONDS)):
                raise RuntimeError(
                    f"DataLoader worker (pid {workers[dead[0]]}) exited unexpectedly"
                ) from error
            raise

    @property
    def ran_out(self) -> bool:
        """Whether a stream in this process ended within the newest batch."""
        return getattr(getattr(self._iterator, "_dataset_fetcher", None), "ended", False)

    def close(self) -> None:
        """Torch would wait five seconds for each busy worker, and then send a SIGTERM that it ignores."""
        if workers := getattr(self._iterator, "_workers", ()):
            for worker in workers:
                worker.join = functools.partial(_join_briefly, worker)
            with suppress(RuntimeError, OSError):
                self._iterator._shutdown_workers()


def _is_the_users(error: BaseException) -> bool:
    calls = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return bool(calls & {"fetch", "reraise"})


def is_plain(loader: DataLoader[Any]) -> bool:
    """Whether it hands out what its collate function made, unseen. A subclass may work on that further."""
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def prepared(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy whose workers outlast a signal, and are seeded anew for each pass."""
    own = copy.copy(loader)
    own.worker_init_fn = functools.partial(_prepare_worker, loader.worker_init_fn, traces.file_for_workers())
    vars(own).update(persistent_workers=False, _iterator=None)
    return own


def _as_it_is(item: Any) -> Any:
    return item


def mapped(dataset: Any, keys: Iterable[Any], workers: int, pin: bool, then: Any = _as_it_is) -> Batches:
    """`then(dataset[key])` for each key, from workers."""
    generator = torch.Generator()  # or it would draw from the global one
    loader = DataLoader(
        dataset, None, sampler=keys, collate_fn=then, num_workers=workers, pin_memory=pin, generator=generator
    )
    return Batches(prepared(loader))


def call(function: Callable[[], Any]) -> Any:
    """In a worker of its own, so that files which it opens are not handed down to other workers."""
    with closing(mapped([function], [0], 1, False, then=operator.call)) as results:
        return next(results)


def _start_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    others = set(multiprocessing.active_children())
    if (method := (loader.multiprocessing_context or multiprocessing).get_start_method()) != "fork":
        with signals.blocked(signals.TO_THE_RUN):
            resource_tracker.ensure_running()  # starting it unblocks SIGINT and SIGTERM, so not below
    with signals.blocked(signals.TO_THE_RUN):  # they inherit that, so none gets a signal while unprepared
        try:
            return iter(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if "pickle" not in str(error) and "local object" not in str(error):
                raise
            raise Refusal(
                f"loader workers start by {method} here, and cannot be sent the data: {error}. "
                "Define its classes and functions at the top of a file, or set data.workers=0"
            ) from None
        finally:
            _started.update(set(multiprocessing.active_children()) - others)  # also if we were interrupted


def _prepare_worker(their_init: Callable[[int], None] | None, trace: Path | None, worker: int) -> None:
    # A data set may start processes, which SIGTERM must end. They would inherit SIG_IGN, but not a handler.
    multiprocessing.current_process().daemon = False
    for number in signals.TO_THE_RUN:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    signals.handle([signal.SIGTERM], lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.TO_THE_RUN)
    trainer = multiprocessing.parent_process()
    is_its_child = trainer is not None and multiprocessing.get_start_method() != "forkserver"
    linux.die_with_parent(True, trainer.pid if trainer and is_its_child else None)
    if trace is not None:
        traces.trace_worker(trace, worker)
    if their_init is not None:
        their_init(worker)


def _join_briefly(worker: Any, timeout: float | None = None) -> None:
    type(worker).join(worker, _GRACE_SECONDS)
    if worker.is_alive():
        worker.kill()
        type(worker).join(worker)


@atexit.register
def _kill_the_rest() -> None:
    """After a step that hung, `multiprocessing` would send a SIGTERM and then wait for ever."""
    for worker in _started.intersection(multiprocessing.active_children()):
        worker.kill()
