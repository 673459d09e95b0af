"""One launch of a run in this process: its work on a thread of its own, from the claim to the unlocking."""

import contextlib
import functools
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Protocol

import tui_trainer
from tui_trainer.config import Config
from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.failures import Failure
from tui_trainer.launch.groups.folds import Folds
from tui_trainer.launch.groups.group import Group
from tui_trainer.launch.resolve import folders
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.launch.training import Training
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Event, Launched
from tui_trainer.run.folder import FORMAT
from tui_trainer.run.journal import JournalReader
from tui_trainer.run.outcome import Ending
from tui_trainer.run.status import Status
from tui_trainer.run.write.writer import Listener


class Work(Protocol):
    """What a launch does: the `Training` of one run, or a `Group` of runs."""

    def run(self, accept: Callable[[], None]) -> Ending | Failure:
        """Calls `accept` once nothing more can refuse the launch."""

    def write_output(self, lines: str) -> None: ...

    def abandon(self, ending: Ending) -> Ending | Failure:
        """From another thread. A failure that it has learnt of is the better ending."""

    def close(self, ending: Ending) -> None: ...


class Launch:
    """Also the `Link` that a dashboard in this process holds."""

    attached = False
    read_only = False

    def __init__(
        self,
        claim: Claim,
        listeners: tuple[Listener, ...] = (),
        began: float | None = None,
        before_torch: Callable[[], object] = lambda: None,
    ) -> None:
        """`listeners` must return at once. `quit_after_minutes` counts from `began`, by `time.monotonic`."""
        self.config = claim.config
        self.ending: Ending | None = None
        self.error: BaseException | None = None
        self.trace: str | None = None  # of `error`, where it would help the user
        self.accepted = False  # False for good if it is refused, and then the folder is as it was before
        self._claim, self._writer = claim, folders.open_writer(claim)
        self.folder = self._writer.folder
        self._builder = make_builder(claim.config, self.folder.source)
        self._closing, self._closed = threading.Lock(), threading.Event()
        self._work = self._choose_work(listeners, began or time.monotonic())
        self._writer.activity = "loading torch"
        self._writer.listeners += listeners
        self._writer.start()
        threading.Thread(target=self._run, args=(before_torch,), name="engine", daemon=True).start()

    def status(self) -> Status:
        return self._writer.status()

    def events(self, kinds: Iterable[type[Event]] | None = None, offset: int = 0) -> JournalReader:
        return JournalReader(self.folder, kinds, offset)

    def send(self, command: Command) -> None:
        """Safe in a signal handler."""
        if self.ending is not None:
            raise Refusal(f"the run has ended: its state is {self.ending.state}")
        self._writer.commands.put(command)

    def wait(self, seconds: float | None = None) -> bool:
        """True once the launch is over and its folder is complete and unlocked."""
        return self._closed.wait(seconds)

    def show_bar(self, line: str) -> None:
        """A line that is being redrawn, such as a download's. It is the activity until training begins."""
        if not self.accepted:
            self._writer.activity = self.config.redact(line)

    def write_output(self, lines: str) -> None:
        """What the user's code printed."""
        self._work.write_output(lines)

    def say(self, text: str) -> None:
        self._writer.say(text, "warning")

    def abandon(self, ending: Ending) -> None:
        """End without the engine, which is stuck or has nothing to save. The process must exit next."""
        self._close(self._work.abandon(ending))

    def _choose_work(self, listeners: tuple[Listener, ...], began: float) -> Work:
        if (plan := Folds.of(self.config)) is None:
            return Training(self._claim, self._builder, self._writer, began, self.abandon)
        launch_member = functools.partial(Launch, began=began)
        return Group(plan, self._claim, self._builder, self._writer, launch_member, listeners)

    def _run(self, before_torch: Callable[[], object]) -> None:
        try:
            self._writer.emit(_launched(self.config, self.status()))
            for level, text in self._claim.notes:
                self._writer.say(text, level)
            if not self._claim.lock.supported:
                self.say("this file system has no locks: do not start this run twice at once")
            before_torch()
            outcome = self._work.run(self._accept)
        except BaseException as error:
            outcome = Failure.of(error)
        self._close(outcome)

    def _accept(self) -> None:
        with self._closing, folders.writing_to(self.folder.path):
            if self.ending is not None:
                raise Refusal("the launch was abandoned")  # and `fit` has left its process running
            if not self.accepted:
                folders.record_config(self._claim)
                folders.record_sources(self._claim, self._builder.user_files())
                self._writer.open_journal()
                self.accepted = True

    def _close(self, outcome: Ending | Failure) -> None:
        ending = self._record_failure(outcome) if isinstance(outcome, Failure) else outcome
        with self._closing:
            if self.ending is not None:
                return
            self.ending = ending._replace(reason=self.config.redact(ending.reason))
            self._work.close(ending)
            with contextlib.suppress(OSError):
                if self.accepted:  # files that were imported only while it trained
                    folders.record_sources(self._claim, self._builder.user_files(), only_new=True)
            self._writer.end(ending)
            if not self.accepted:
                folders.undo(self._claim)
            self.folder.release()
            self._closed.set()

    def _record_failure(self, failure: Failure) -> Ending:
        self.error = failure.error
        if failure.trace is not None and self.trace is None:
            self.trace = self.config.redact(failure.trace)
            if not failure.is_logged:
                self._writer.say(failure.trace, "error")
            with contextlib.suppress(Refusal):
                self._accept()  # a fault in the user's code is the run's outcome, not a refusal
        return failure.ending


def _launched(config: Config, status: Status) -> Launched:
    """What each launch records about itself."""
    versions = {"tui-trainer": tui_trainer.__version__, "python": platform.python_version()}
    for package in ("torch", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Launched(
        format=FORMAT,
        launch=status.launch,
        config=config.flat,
        config_text=config.to_yaml(),
        command=[config.redact(word) for word in sys.argv],
        host=status.host,
        pid=status.pid or 0,
        versions=versions,
        git=_git_commit(),
    )


def _git_commit() -> str | None:
    """Of the working directory, with `-dirty` for uncommitted changes."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
