"""Runs the user's code outside a run, and tells of its faults as a run would."""

import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.output import complain
from tui_trainer.config import Config, load_config
from tui_trainer.errors import Refusal
from tui_trainer.launch.failures import explain
from tui_trainer.run import signals

_AGAIN_SECONDS = 0.05
_MOST_POSTPONEMENTS = 20
# An exception in these can leave a loader's queue locked for good, or its worker in mid-handshake.
_FRAGILE_MODULES = ("threading", "multiprocessing")


class _Terminated(BaseException):
    """Unwinds the stack, so that temporary folders and loader workers go too."""


def config_of(words: Sequence[str]) -> Config:
    sources, overrides = split_words(words)
    if not sources:
        raise Refusal("give a config file")
    return load_config(sources, overrides)


def trial(config: Config, work: Callable[[], int]) -> int:
    """Returns the exit code."""
    postponements = itertools.count()

    def interrupt(number: int, frame: Any) -> None:
        is_fragile = frame is not None and frame.f_globals.get("__name__", "").startswith(_FRAGILE_MODULES)
        if not is_fragile or next(postponements) >= _MOST_POSTPONEMENTS:
            raise KeyboardInterrupt if number == signal.SIGINT else _Terminated
        _signal_later(number)

    is_interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    undo = signals.handle(
        [signal.SIGTERM, signal.SIGINT] if is_interruptible else [signal.SIGTERM], interrupt
    )
    hook, sys.unraisablehook = sys.unraisablehook, _signal_again
    try:
        return work()
    except _Terminated:
        return 128 + signal.SIGTERM
    except Exception as error:
        ending, trace = explain(error)
        if trace is not None:
            complain(config.redact(trace))
        complain(f"error: {config.redact(ending.reason)}")
        return ending.exit_code
    finally:
        undo()
        sys.unraisablehook = hook


def warner(config: Config) -> Callable[[str], None]:
    return lambda words: complain(f"warning: {config.redact(words)}")


def _signal_again(swallowed: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that meets a finalizer or a fork's hooks, and the signal with it."""
    numbers = {_Terminated: signal.SIGTERM, KeyboardInterrupt: signal.SIGINT}
    if (number := numbers.get(swallowed.exc_type)) is None:
        sys.__unraisablehook__(swallowed)
    else:
        _signal_later(number)


def _signal_later(number: int) -> None:
    threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), number)).start()
