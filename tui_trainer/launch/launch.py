"""One launch of a run in this process: the engine on a thread of its own, and all that reads its events."""

import contextlib
import functools
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.distributed.leading import Lead, find_crew
from tui_trainer.launch.failures import explain
from tui_trainer.launch.groups.folds import Folds, has_folds
from tui_trainer.launch.provenance import launched
from tui_trainer.launch.resolve import folders, replaying
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.launch.sinks import make_sinks, require_extras
from tui_trainer.run.commands import ACTIONS, Command
from tui_trainer.run.events import Event, StateChanged
from tui_trainer.run.outcome import Ending
from tui_trainer.run.status import Status, encode_status, write_status
from tui_trainer.run.write.log import RunLog
from tui_trainer.run.write.owned import OwnedFolder
from tui_trainer.run.write.recorder import Recorder
from tui_trainer.sinks.relay import Relay

if TYPE_CHECKING:
    from tui_trainer.engine.parallel.ranks import Ranks

Listener = Callable[[list[Event]], None]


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
        self._claim = claim
        self._began = began or time.monotonic()
        self._builder = make_builder(claim.config, claim.folder.source)
        self._relays: list[Relay] = []
        self._lead: Lead | None = None
        self._closing = threading.Lock()
        self._over, self._closed = threading.Event(), threading.Event()
        try:
            with folders.writing_to(claim.folder.log):
                self.folder = claim.folder = OwnedFolder(claim.folder, claim.lock, claim.group)
                self._recorder = Recorder(claim.folder, _starting_status(claim), claim.config.redact)
                self._log = RunLog(claim.folder)
        except Refusal:
            claim.lock.release()
            raise
        self._folds = Folds(claim, self._recorder, listeners) if has_folds(claim.config) else None
        self.folder.reporter = self._recorder
        self._recorder.activity = "loading torch"
        self._recorder.scribe.listeners += [self._log.write_events, *listeners]
        self._recorder.scribe.start()
        threading.Thread(target=self._work, args=(before_torch,), name="engine", daemon=True).start()

    def status(self) -> Status:
        return self._recorder.status()

    def send(self, command: Command) -> None:
        """Safe in a signal handler."""
        if self.ending is not None:
            raise Refusal(f"the run has ended: its state is {self.ending.state}")
        self._recorder.commands.put(command)

    def wait(self, seconds: float | None = None) -> bool:
        """True once the launch is over and its folder is complete and unlocked."""
        return self._closed.wait(seconds)

    def show_bar(self, line: str) -> None:
        """A line that is being redrawn, such as a download's. It is the activity until training begins."""
        if not self.accepted:
            self._recorder.activity = self.config.redact(line)

    def write_output(self, lines: str) -> None:
        """What the user's code printed."""
        if self._folds is not None and (fold := self._folds.launch) is not None:
            fold.write_output(lines)
        else:
            self._log.write(self.config.redact(lines))

    def say(self, text: str) -> None:
        self._recorder.say(text, "warning")

    def abandon(self, ending: Ending) -> None:
        """End without the engine, which is stuck or has nothing to save. The process must exit next."""
        if self._folds is not None and (fold := self._folds.launch) is not None:
            fold.abandon(ending)
        # Torchrun sends SIGTERM when another rank has failed, and that failure is the news.
        failure = None if self._lead is None else self._lead.blame(None)
        self._close(ending if failure is None else self._fail(failure.ending, failure.trace))

    def _work(self, before_torch: Callable[[], object]) -> None:
        claim, recorder = self._claim, self._recorder
        try:
            recorder.emit(launched(self.config, recorder.status()))
            for level, text in claim.notes:
                recorder.say(text, level)
            if not claim.lock.supported:
                recorder.say("this file system has no locks: do not start this run twice at once", "warning")
            replaying.take_up_script(claim)
            before_torch()
            ending = self._train() if self._folds is None else self._train_folds(self._folds)
        except BaseException as error:
            if self._lead is not None and (failure := self._lead.blame(error)) is not None:
                ending = self._fail(failure.ending, failure.trace)
            else:
                self.error = error
                ending = self._fail(*explain(error))
        self._close(ending)

    def _fail(self, ending: Ending, trace: str | None) -> Ending:
        if trace is not None and self.trace is None:
            self.trace = self.config.redact(trace)
            self._recorder.say(trace, "error")
            with contextlib.suppress(OSError):
                self._accept()  # a fault in the user's code is the run's outcome, not a refusal
        return ending

    def _train(self) -> Ending:
        if (crew := find_crew(self.config, self._recorder)) is None:
            from tui_trainer.engine.parallel.ranks import Ranks  # torch takes seconds to load, so only now

            return self._train_on(Ranks())
        crew.on_output = self.write_output
        self._lead = Lead(crew, self._claim, self._recorder, self.abandon)
        with self._lead.ranks() as ranks:
            return self._train_on(ranks)

    def _train_on(self, ranks: "Ranks") -> Ending:
        from tui_trainer.engine.build import Site
        from tui_trainer.engine.training import train

        site = Site(
            config=self.config,
            builder=self._builder,
            folder=self.folder,
            reporter=self._recorder,
            ranks=ranks,
            launched=self._began,
        )
        require_extras(self.config)
        return train(site, self._claim.origin, self._begin)

    def _train_folds(self, folds: Folds) -> Ending:
        self._builder.check_targets()  # imports the user's files, which the whole records too
        ending = folds.train(functools.partial(Launch, began=self._began), self._accept)
        if folds.launch is not None:
            self.error, self.trace = folds.launch.error, folds.launch.trace
        return ending

    def _begin(self) -> None:
        recorder = self._recorder
        sinks = make_sinks(self.config, self._builder, self.folder)
        with folders.writing_to(self.folder.path):
            self._accept()
        if not self.accepted:
            raise Refusal("the launch was abandoned")  # and `fit` has left its process running
        self._relays = [Relay(name, sink, recorder.alert) for name, sink in sinks.items()]
        recorder.scribe.listeners += [relay.offer for relay in self._relays]
        if self.config.settings.log.system:
            from tui_trainer.launch.process.system import watch_system

            arguments = (self.folder, recorder.emit, self._over)
            threading.Thread(target=watch_system, args=arguments, name="system", daemon=True).start()

    def _accept(self) -> None:
        with self._closing:
            if not self.accepted and not self._over.is_set():
                folders.record_config(self._claim)
                folders.record_sources(self._claim, self._builder.user_files())
                self._recorder.scribe.open_journal()
                self.accepted = True

    def _close(self, ending: Ending) -> None:
        with self._closing:
            if self._over.is_set():
                return
            self._over.set()
            claim, recorder = self._claim, self._recorder
            self.ending = ending._replace(reason=self.config.redact(ending.reason))
            if self._lead is not None:
                self._lead.close(ending)
            if self.accepted:
                with contextlib.suppress(OSError):  # files that were imported only while it trained
                    folders.record_sources(claim, self._builder.user_files(), only_new=True)
                    replaying.drop_script_if_played(claim, ending)
            recorder.emit(StateChanged(**ending._asdict()))
            recorder.scribe.write_events()
            for relay in self._relays:
                relay.close()
            recorder.scribe.close()
            if not self.accepted:
                _undo(claim)
            self.folder.release()
            self._closed.set()


def _starting_status(claim: Claim) -> Status:
    return msgspec.structs.replace(
        claim.previous or Status(),
        name=claim.config.settings.name,
        state="starting",
        reason="",
        exit_code=None,
        ended_by=None,
        actions=ACTIONS,
        launch=uuid.uuid4().hex[:12],
        host=socket.gethostname(),
        pid=os.getpid(),
        locked=claim.lock.supported,
        alerts={},
        answers=[],
    )


def _undo(claim: Claim) -> None:
    with contextlib.suppress(OSError):
        if claim.previous is None:
            folders.discard(claim)
        else:
            write_status(claim.folder, encode_status(claim.previous))
