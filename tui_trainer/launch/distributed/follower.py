"""A rank other than 0. It trains as it is told, writes nothing, and reports to rank 0."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from tui_trainer.config import Config, load_config_text
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.distributed.connection import Assignment, Connection, Done, Ready, Shutdown
from tui_trainer.launch.failures import Failure, RankGone
from tui_trainer.launch.process.exiting import run_exit_handlers
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.process.watchdog.handle import Watchdog
from tui_trainer.launch.process.watchdog.messages import Pulse
from tui_trainer.run.commands import Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.linux import die_with_parent
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.placement import Placement
from tui_trainer.run.signals import TO_THE_RUN
from tui_trainer.run.tracking import tracked
from tui_trainer.run.vitals import Vitals
from tui_trainer.run.write.reporter import Reporter

_LINGER_SECONDS = 5.0


class Follower:
    def __init__(self, place: Placement, line: Connection, own_config: Config | None = None) -> None:
        self.failure: Failure | None = None
        self.before_reporting: Callable[[], None] = lambda: None
        self._place, self._line, self._own_config = place, line, own_config
        self._reporter = Reporter()
        self._over = threading.Event()
        self._watchdog: Watchdog | None = None

    def send(self, command: Command) -> None:
        """Safe in a signal handler."""
        self._reporter.commands.put(command)

    def serve(self) -> Shutdown | None:
        """Until rank 0 shuts it down or vanishes, whatever the engine is doing."""
        import tui_trainer.engine.training  # noqa: F401  (while rank 0 loads torch too)

        while isinstance(message := self._line.receive(), Assignment):
            threading.Thread(target=self._work, args=(message,), name="engine", daemon=True).start()
        self._over.set()
        if self._watchdog is not None:  # the engine may be stuck
            self._watchdog.close()
        return message if isinstance(message, Shutdown) else None

    def _work(self, assignment: Assignment) -> None:
        config = None
        try:
            config = self._config_of(assignment)
            with contextlib.ExitStack() as cleanup:
                try:
                    self._train(assignment, config, cleanup)
                except BaseException as error:  # leaving the process group may hang, so tell of it first
                    self._fail(error, config)
                    raise
        except BaseException as error:
            self._fail(error, config)
        else:
            self.before_reporting()
            self._line.send(Done())

    def _fail(self, error: BaseException, config: Config | None) -> None:
        if self.failure is None:
            own, redact = Failure.of(error), str if config is None else config.redact
            ending = own.ending._replace(reason=redact(own.ending.reason))
            self.failure = Failure(ending, own.trace and redact(own.trace), is_secondary=own.is_secondary)
            self.before_reporting()
            self._line.send(self.failure)
            if not self._over.wait(_LINGER_SECONDS):  # rank 0 answers with the run's exit code
                self._line.hang_up()

    def _config_of(self, assignment: Assignment) -> Config:
        """Read anew, so that `${env:...}` is this machine's."""
        if assignment.config_text is not None:
            return load_config_text(assignment.config_text, RunFolder(assignment.folder).config)
        assert self._own_config is not None
        return self._own_config.with_values({"seed": assignment.seed})

    def _train(self, assignment: Assignment, config: Config, cleanup: contextlib.ExitStack) -> None:
        from tui_trainer.engine.build import Setup
        from tui_trainer.engine.compute.devices import choose_device
        from tui_trainer.engine.parallel.distributed import find_store, joined
        from tui_trainer.engine.training import train
        from tui_trainer.launch.process.system import watch_rank

        place, folder = self._place, tracked(RunFolder(assignment.folder))
        with contextlib.suppress(OSError):  # this host may lack the folder
            vitals = Vitals(folder, assignment.launch)
            self._watchdog = Watchdog(vitals, config, place.rank, lambda: Pulse(ranks=place.size), events=[])
            cleanup.callback(self._watchdog.close)
        choose_device(config, place.local_rank)  # refuses a missing GPU before the others wait for it
        store = find_store(
            place.leader_address, assignment.store_port, config.settings.distributed.timeout_minutes
        )
        self._line.send(Ready())
        ranks = cleanup.enter_context(joined(config, place, store, self._check))
        if config.settings.log.system:
            cleanup.callback(watch_rank(ranks, self._line.send))
        builder = make_builder(config, folder.source)
        setup = Setup(config, builder, folder, self._reporter, ranks, launched=time.monotonic())
        train(setup, assignment.start, lambda: None)

    def _check(self) -> None:
        if self._over.is_set():
            raise RankGone


def main() -> None:
    """One that `devices: N` started. Its arguments are its rank, their number, and its socket."""
    die_with_parent(True)
    rank, size, descriptor = map(int, sys.argv[1:])
    follower = Follower(Placement(rank, size, rank, size), Connection(socket.socket(fileno=descriptor)))
    with SignalHandler(restore=False) as signals:
        signals.send = follower.send
        signal.pthread_sigmask(signal.SIG_UNBLOCK, TO_THE_RUN)
        shutdown = follower.serve()
    run_exit_handlers()
    os._exit(FAILED if shutdown is None else shutdown.exit_code)  # the engine may be stuck in a collective


if __name__ == "__main__":
    main()
