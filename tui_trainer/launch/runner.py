"""One launch of a run in this process, on a thread of its own, from the claim to the unlocking."""

import abc
import contextlib
import platform
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import metadata

import tui_trainer
from tui_trainer.config import Config
from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.distributed.leader import Leader, find_peers
from tui_trainer.launch.failures import Failure
from tui_trainer.launch.local import LocalRun, git_commit
from tui_trainer.launch.process.capture import OutputCapture
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.resolve import replaying
from tui_trainer.launch.resolve.claim import Claim, writing_to
from tui_trainer.launch.sinks import make_sinks, require_extras
from tui_trainer.launch.unattended import Unattended
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Launched
from tui_trainer.run.folder import FORMAT
from tui_trainer.run.outcome import Ending, left_by
from tui_trainer.run.status import Status
from tui_trainer.run.write.writer import Listener


class Runner(LocalRun):
    """A `TrainingRunner` or a `GroupRunner`."""

    def __init__(self, claim: Claim, listeners: Sequence[Listener], began: float) -> None:
        """`listeners` must return at once. `quit_after_minutes` counts from `began`, by `time.monotonic`."""
        self.claim, self.config, self.listeners, self.began = claim, claim.config, listeners, began
        super().__init__(claim.open_writer())
        self.builder = make_builder(claim.config, self.folder.source)
        self.error: BaseException | None = None
        self._vanished: Sequence[int] = ()  # the ranks that went without a word
        self._closing = threading.Lock()
        self._unattended = Unattended(claim, self.writer, self.abandon)

    @abc.abstractmethod
    def _work(self) -> Ending | Failure:
        """On the runner's thread. It calls `_accept` on its way."""

    def _clean_up(self, ending: Ending) -> None:
        """Before the ending is written, on whichever thread ends the launch."""

    def start(self, before_torch: Callable[[], object]) -> None:
        self.writer.activity = "loading torch"
        self.writer.listeners += self.listeners
        self.writer.start()
        threading.Thread(target=self._run, args=(before_torch,), name="engine", daemon=True).start()

    def connect(self, signals: SignalHandler, capture: OutputCapture | None = None) -> None:
        if capture is not None:
            capture.on_lines, capture.on_redraw = self.write_output, self._show_bar
        signals.send, signals.pass_on = self.send, None
        if signals.leave is not None and self.ending is None:  # it came before there was anyone to tell
            self.send(Command("quit", source=signals.leave))

    def write_output(self, lines: str) -> None:
        """What the user's code printed."""
        self.writer.write_output(lines)

    def quit_now(self, source: str) -> None:
        ending = left_by(source)
        when = "and did not wait for the step to end" if self.accepted else "before training began"
        self.abandon(ending._replace(reason=f"{ending.reason} {when}"))

    def abandon(self, ending: Ending) -> None:
        """End without the engine, which is stuck or has nothing to save. The process must exit next."""
        self._close(ending)

    def _show_bar(self, line: str) -> None:
        """A line that is being redrawn, such as a download's. It is the activity until training begins."""
        if not self.accepted:
            self.writer.activity = self.config.redact(line)

    def _run(self, before_torch: Callable[[], object]) -> None:
        try:
            self.writer.emit(_launched(self.config, self.status()))
            for level, text in self.claim.notes:
                self.writer.say(text, level)
            if not self.claim.lock.supported:
                self.warn("this file system has no locks: do not start this run twice at once")
            before_torch()
            self._unattended.check_urls()
            outcome = self._work()
        except BaseException as error:
            outcome = Failure.of(error)
        self._close(outcome)

    def _watch(self, *, judges: bool) -> None:
        with self._closing:
            if self.ending is None:
                self._unattended.watch(judges=judges)

    def _accept(self) -> None:
        with self._closing, writing_to(self.folder.path):
            if self.ending is not None:
                raise Refusal("the launch was abandoned")  # and `fit` has left its process running
            if not self.accepted:
                self.claim.record_config()
                self.claim.record_sources(self.builder.user_files())
                self.writer.open_journal()
                self._unattended.vitals.clear(of_others=True)
                self.accepted = True

    def _close(self, outcome: Ending | Failure) -> None:
        ending = self._record_failure(outcome) if isinstance(outcome, Failure) else outcome
        with self._closing:
            if self.ending is not None:
                return
            ending = self._unattended.explain(ending, self._vanished)
            self.ending = ending._replace(reason=self.config.redact(ending.reason))
            self._clean_up(ending)
            with contextlib.suppress(OSError):
                if self.accepted:  # files that were imported only while it trained
                    self.claim.record_sources(self.builder.user_files(), only_new=True)
            self.writer.end(ending)
            self._unattended.close()
            if not self.accepted:
                self.claim.undo()
            self.folder.release()
            if self.accepted:
                self._unattended.tell_of_ending()
            self._closed.set()

    def _record_failure(self, failure: Failure) -> Ending:
        self.error = failure.error
        if failure.trace is not None and self.trace is None:
            self.trace = self.config.redact(failure.trace)
            if not failure.is_logged:
                self.writer.say(failure.trace, "error")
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
        git=git_commit(),
    )


class TrainingRunner(Runner):
    """Of a single run: its ranks, the engine and the sinks."""

    def __init__(self, claim: Claim, listeners: Sequence[Listener], began: float) -> None:
        super().__init__(claim, listeners, began)
        self._leader: Leader | None = None  # with several ranks
        self._over = threading.Event()

    def _work(self) -> Ending | Failure:
        self._watch(judges=True)
        replaying.load_script(self.claim)
        if (followers := find_peers(self.config, self.writer)) is None:
            return self._train()
        followers.on_output, self._unattended.ranks = self.writer.write_output, followers.place.size
        self._vanished = followers.vanished
        self._leader = Leader(followers, self.claim, self.writer, self.abandon)
        try:
            return self._train()
        except BaseException as error:
            own = Failure.of(error)
            return self._leader.blame(own) or own

    def abandon(self, ending: Ending) -> None:
        """Torchrun sends SIGTERM when another rank has failed, and that failure is the news."""
        self._close((self._leader and self._leader.blame(None)) or ending)

    def _clean_up(self, ending: Ending) -> None:
        self._over.set()
        if self._leader is not None:
            self._leader.close(ending)
        replaying.drop_script_if_played(self.claim, ending)

    def _train(self) -> Ending:
        from tui_trainer.engine.build import Setup  # torch takes seconds to load, so only now
        from tui_trainer.engine.parallel.ranks import Ranks
        from tui_trainer.engine.training import train

        with self._leader.ranks() if self._leader else contextlib.nullcontext(Ranks()) as ranks:
            require_extras(self.config)
            setup = Setup(self.config, self.builder, self.folder, self.writer, ranks, launched=self.began)
            return train(setup, self.claim.start, self._begin)

    def _begin(self) -> None:
        config, writer = self.config, self.writer
        sinks = make_sinks(config, self.builder, self.folder)
        self._accept()
        for name, sink in sinks.items():
            self.add_sink(name, sink)
        if config.settings.log.system:
            from tui_trainer.launch.process.system import watch_system

            arguments = (writer.folder, writer.emit, self._over)
            threading.Thread(target=watch_system, args=arguments, name="system", daemon=True).start()
