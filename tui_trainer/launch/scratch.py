"""The user's code without a run: in a temporary folder, in this process alone. Importing this loads torch."""

import contextlib
import itertools
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from tui_trainer.config import Config
from tui_trainer.engine.build import Job, Setup, built_job
from tui_trainer.engine.checkpoints.file import Checkpoint
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.errors import Exit
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.failures import explain
from tui_trainer.run import signals
from tui_trainer.run.events import Event
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.text import describe
from tui_trainer.run.write.reporter import Reporter

_AGAIN_SECONDS = 0.05
_MOST_POSTPONEMENTS = 20
# An exception in these can leave a loader's queue locked for good, or its worker in mid-handshake.
_FRAGILE_MODULES = ("threading", "multiprocessing")


class _Terminated(BaseException):
    """Unwinds the stack, so that temporary folders and loader workers go too."""


class Transcript(Reporter):
    """`warn` hears of each warning at once."""

    def __init__(self, warn: Callable[[str], None] = lambda _: None) -> None:
        super().__init__()
        self.warn = warn

    def emit(self, event: Event, step: int | None = None) -> None:
        if (told := describe(event)) is not None and told[0] != "info":
            self.warn(told[1])


@contextlib.contextmanager
def scratch_setup(
    config: Config, reporter: Reporter | None = None, source_copies: Path | None = None
) -> Iterator[Setup]:
    """`source_copies` is a run's `source` folder, for the user's files that are gone."""
    config = config.with_values({"quit_after_minutes": None})  # there is nothing to save and come back to
    with tempfile.TemporaryDirectory(prefix="tui-trainer-", ignore_cleanup_errors=True) as directory:
        yield Setup(
            config=config,
            builder=make_builder(config, source_copies),
            folder=RunFolder(Path(directory)),
            reporter=reporter or Reporter(),
            ranks=Ranks(),
            launched=time.monotonic(),
        )


@contextlib.contextmanager
def scratch_job(
    config: Config,
    reporter: Reporter | None = None,
    *,
    checkpoint: Checkpoint | None = None,
    only: Collection[str] | None = None,
    source_copies: Path | None = None,
) -> Iterator[Job]:
    """Ready for its next step or an evaluation: at the start, or with the checkpoint's state.

    `only` names the parts to load, as `JobState.load` takes them.
    """
    with (
        scratch_setup(config, reporter, source_copies) as setup,
        built_job(setup, fresh=checkpoint is None) as job,
    ):
        if checkpoint is not None:
            job.state.load(checkpoint, only)
            job.overrides.reapply()
        job.hooks.start()
        yield job


@contextlib.contextmanager
def trial(config: Config, complain: Callable[[str], None]) -> Iterator[Transcript]:
    """Tells of the warnings and faults of the user's code as a run would. A fault then raises `Exit`."""
    postponements = itertools.count()

    def interrupt(number: int, frame: Any) -> None:
        if number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):  # another thread took it for this one
            signal.raise_signal(number)
            return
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
        yield Transcript(lambda words: complain(f"warning: {config.redact(words)}"))
    except _Terminated:
        raise Exit(128 + signal.SIGTERM) from None
    except Exception as error:
        ending, trace = explain(error)
        if trace is not None:
            complain(config.redact(trace))
        complain(f"error: {config.redact(ending.reason)}")
        raise Exit(ending.exit_code) from None
    finally:
        undo()
        sys.unraisablehook = hook


def _signal_again(swallowed: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that meets a finalizer or a fork's hooks, and the signal with it."""
    numbers = {_Terminated: signal.SIGTERM, KeyboardInterrupt: signal.SIGINT}
    if (number := numbers.get(swallowed.exc_type)) is None:
        sys.__unraisablehook__(swallowed)
    else:
        _signal_later(number)


def _signal_later(number: int) -> None:
    threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), number)).start()
