"""`fit` runs in someone else's process, and leaves it as it found it."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Iterator

from tui_trainer.cli.output import complain
from tui_trainer.cli.training import on_terminal
from tui_trainer.errors import Refusal

_training = threading.Lock()
_engines: list[threading.Thread] = []  # one that was interrupted while it built its job may still be at it
_ENDING_SECONDS = 2.0
_HOLDING_THE_JOB = ("engine", "system")  # threads that end a moment after their launch
_TERMINAL_SIGNALS = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    if not _training.acquire(blocking=False):
        raise Refusal(
            "another fit() is under way in this process, and the two would share its random generators; "
            "use a process for each"
        )
    others = set(threading.enumerate())
    try:
        for engine in _engines:
            engine.join(_ENDING_SECONDS)
            if engine.is_alive():
                complain("waiting for the interrupted fit() to get out of your code")
                engine.join()
        _engines.clear()
        yield
    finally:
        _engines.extend(one for one in threading.enumerate() if one.name == "engine" and one not in others)
        _training.release()


@contextlib.contextmanager
def freeing_memory() -> Iterator[list[object]]:
    """The caller's next model may need this one's GPU memory, also in the handler of a failure.

    Objects put into the list are emptied, for those that something else keeps alive.
    """
    others, handled = set(threading.enumerate()), sys.exception()
    spent: list[object] = []
    try:
        yield spent
    finally:
        threads = [one for one in set(threading.enumerate()) - others if one.name in _HOLDING_THE_JOB]
        for thread in threads:
            thread.join(_ENDING_SECONDS)
        while spent and not any(thread.is_alive() for thread in threads):  # a stuck engine still needs them
            vars(spent.pop()).clear()
        _clear_frames(sys.exception(), {handled})
        gc.collect()  # a job's parts refer to each other


def _clear_frames(error: BaseException | None, seen: set[BaseException | None]) -> None:
    """Tracebacks keep their lines, and lose their variables."""
    if error is not None and error not in seen:
        seen.add(error)
        traceback.clear_frames(error.__traceback__)
        _clear_frames(error.__cause__, seen)
        _clear_frames(error.__context__, seen)


@contextlib.contextmanager
def restoring_generators() -> Iterator[None]:
    """Training seeds them. A search that draws its next trial after each `fit` would repeat itself."""
    import numpy as np
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def prints_to_descriptors() -> bool:
    """False in a notebook, and wherever else `sys.stdout` was replaced."""
    return sys.stdout is sys.__stdout__


def can_take_terminal() -> bool:
    """The dashboard needs the signals, which only the main thread gets, and an event loop of its own."""
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        return False
    return on_terminal() and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def restoring_terminal() -> Iterator[None]:
    """The dashboard takes standard input and these signals for good, as suits a command."""
    keyboard, handlers = os.dup(0), {number: signal.getsignal(number) for number in _TERMINAL_SIGNALS}
    try:
        yield
    finally:
        os.dup2(keyboard, 0)
        os.close(keyboard)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
