"""Runs the user's code outside a run, and tells of its faults as a run would."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.output import complain
from tui_trainer.config import Config, load_config
from tui_trainer.errors import Refusal
from tui_trainer.launch.failures import explain
from tui_trainer.run import signals

_AGAIN_SECONDS = 0.05


class _Terminated(BaseException):
    """Unwinds the stack, so that temporary folders and loader workers go too."""


def config_of(words: Sequence[str]) -> Config:
    sources, overrides = split_words(words)
    if not sources:
        raise Refusal("give a config file")
    return load_config(sources, overrides)


def trial(config: Config, work: Callable[[], int]) -> int:
    """Returns the exit code."""
    undo = signals.handle([signal.SIGTERM], _terminate)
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
        threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), number)).start()


def _terminate(*_: object) -> NoReturn:
    raise _Terminated
