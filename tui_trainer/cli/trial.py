"""Runs the user's code outside a run, and tells of its faults as a run would."""

import signal
from collections.abc import Callable
from typing import NoReturn

from tui_trainer.cli.output import complain
from tui_trainer.config import Config
from tui_trainer.launch.failures import explain


class _Terminated(BaseException):
    """Unwinds the stack, so that temporary folders and loader workers go too."""


def trial(config: Config, work: Callable[[], int]) -> int:
    """Returns the exit code."""
    previous = signal.signal(signal.SIGTERM, _terminate)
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
        signal.signal(signal.SIGTERM, previous)


def warner(config: Config) -> Callable[[str], None]:
    return lambda words: complain(f"warning: {config.redact(words)}")


def _terminate(*_: object) -> NoReturn:
    raise _Terminated
