"""Rank 0's side of a launch with several ranks: it starts or finds the others, and hears of failures."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

from tui_trainer.config import Config
from tui_trainer.launch.distributed.connection import Assignment, Connection, Done, Printed, Ready, Shutdown
from tui_trainer.launch.failures import Failure, RankGone
from tui_trainer.launch.process.capture import last_state
from tui_trainer.launch.resolve.claim import Claim
from tui_trainer.run import events, signals
from tui_trainer.run.events import RankReading
from tui_trainer.run.outcome import FAILED, Ending, failed
from tui_trainer.run.placement import Placement, slurm_task_of
from tui_trainer.run.write.reporter import Recorder, Reporter

if TYPE_CHECKING:
    from tui_trainer.engine.parallel.ranks import Ranks

_NEWS_SECONDS = 3.0  # a collective may break before the connection tells why
_GRACE_SECONDS = 10.0  # for the engine to notice by itself, and to finish a checkpoint that is under way
_PARTING_SECONDS = 10.0
_ROUND_SECONDS = 0.1
_LONGEST_LINE = 1 << 16
_EXIT_SECONDS = 2.0
_FOLLOWER = f"{__package__}.follower"


class Peers:
    """The other ranks, as rank 0 sees them."""

    of_launcher: "Peers | None" = None  # inside `take_part`, those for every launch of this process

    def __init__(
        self, place: Placement, lines: dict[int, Connection], how_gone: Callable[[int], str]
    ) -> None:
        """`how_gone` has words for a rank that vanished, such as "was killed by SIGKILL"."""
        self.place = place
        self.on_output: Callable[[str], None] = lambda _: None
        self.readings: dict[int, RankReading] = {}
        self.failures: dict[int, Failure] = {}  # in the order of arrival
        self.vanished: list[int] = []  # the ranks that went without a word
        self._lines, self._how_gone = lines, how_gone
        self._reached: dict[int, Ready | Done] = {}
        self._is_shut_down = False
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(target=self._listen, args=item, name=f"rank {item[0]}", daemon=True)
            for item in lines.items()
        ]
        for thread in self._threads:
            thread.start()

    def assign(self, assignment: Assignment) -> None:
        self._reached.clear()
        for line in self._lines.values():
            line.send(assignment)

    def wait_until(self, stage: Ready | Done, seconds: float) -> bool:
        """Whether all have reached it. A failure or a shutdown ends the wait."""

        def reached() -> bool:
            return all(self._reached.get(rank) == stage for rank in self._lines)

        with self._changed:
            self._changed.wait_for(lambda: reached() or self.is_broken, seconds)
            return reached()

    @property
    def is_broken(self) -> bool:
        return self._is_shut_down or bool(self.failures)

    def cause(self, seconds: float = 0.0) -> tuple[int, Failure] | None:
        """The first rank that failed by itself, if there is one within this time."""

        def first() -> tuple[int, Failure] | None:
            return next((item for item in self.failures.items() if not item[1].is_secondary), None)

        with self._changed:
            return self._changed.wait_for(first, seconds)

    def shut_down(self, shutdown: Shutdown) -> None:
        with self._changed:
            if self._is_shut_down:
                return
            self._is_shut_down = True
            self._changed.notify_all()
        for line in self._lines.values():
            line.send(shutdown)

    def close(self, seconds: float) -> None:
        """After the shutdown. It hears the followers out, for this long each."""
        for thread, line in zip(self._threads, self._lines.values(), strict=True):
            thread.join(seconds)
            line.hang_up()
            thread.join()
            line.close()

    def _listen(self, rank: int, line: Connection) -> None:
        while (message := line.receive()) is not None:
            if isinstance(message, Printed):
                self.on_output("".join(f"[rank {rank}] {text}\n" for text in message.lines.splitlines()))
            elif isinstance(message, RankReading):
                self.readings[rank] = message
            else:
                self._note(rank, message)
        if not self._is_shut_down and rank not in self.failures:
            self.vanished.append(rank)
            self._note(rank, Failure(failed(self._how_gone(rank))))

    def _note(self, rank: int, message: Ready | Done | Failure) -> None:
        with self._changed:
            if isinstance(message, Failure):
                self.failures = self.failures | {rank: message}
            else:
                self._reached[rank] = message
            self._changed.notify_all()


class SpawnedPeers(Peers):
    """For `devices: N`: children of rank 0, which end at the latest with the thread that made them."""

    def __init__(self, size: int) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._printers: list[threading.Thread] = []
        lines = {rank: self._start(rank, size) for rank in range(1, size)}
        super().__init__(Placement(0, size, 0, size), lines, self._fate_of)

    def close(self, seconds: float) -> None:
        super().close(seconds)
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.kill()
            process.wait()
        for printer in self._printers:
            printer.join(_EXIT_SECONDS)

    def _start(self, rank: int, size: int) -> Connection:
        ours, theirs = socket.socketpair()
        path = [sysconfig.get_path("stdlib"), *sys.path]  # or a user's types.py would hide Python's own
        with theirs, signals.blocked(signals.TO_THE_RUN):  # until it has its handlers
            process = self._processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", _FOLLOWER, str(rank), str(size), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, path))},
                start_new_session=True,  # the terminal is rank 0's business
            )
        for stream, descriptor in ((process.stdout, 1), (process.stderr, 2)):
            printer = threading.Thread(target=_print_as, args=(rank, stream, descriptor), daemon=True)
            printer.start()
            self._printers.append(printer)
        return Connection(ours)

    def _fate_of(self, rank: int) -> str:
        try:
            code = self._processes[rank].wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "its process vanished"
        if code >= 0:
            return f"its process exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
        return f"its process was killed by {name}{hint}"


def _print_as(rank: int, stream: IO[bytes], descriptor: int) -> None:
    """As rank 0's own output, so it reaches the log. That includes the last words of a crash in C code."""
    with stream:
        while line := stream.readline(_LONGEST_LINE):
            with contextlib.suppress(OSError):
                os.write(descriptor, b"[rank %d] %s\n" % (rank, last_state(line.rstrip(b"\r\n"))))


def find_peers(config: Config, reporter: Reporter) -> Peers | None:
    """The launcher's followers, or new ones, or None for a process on its own."""
    devices, count = config.settings.devices, config.settings.device_count
    if (peers := Peers.of_launcher) is not None:
        if devices != 1 and peers.place.local_size not in (None, count):
            raise config.error(
                "devices", f"asks for {count} ranks, but the launcher started {peers.place.local_size} here"
            )
        return peers
    if (task := slurm_task_of()) is not None:
        reporter.say(f"srun's {task[1]} tasks are independent of each other, as MASTER_ADDR is not set")
    if count > 1 and config.has_live_objects:
        raise config.error(
            "devices",
            "starts further processes, and live objects cannot be handed to those. "
            "Name them by `_target_`, or run the script under torchrun",
        )
    return SpawnedPeers(count) if count > 1 else None


class Leader:
    def __init__(
        self, peers: Peers, claim: Claim, reporter: Recorder, give_up: Callable[[Ending], None]
    ) -> None:
        """`give_up` is called if a rank has failed and the engine does not notice."""
        self._peers, self._claim, self._reporter, self._give_up = peers, claim, reporter, give_up
        self._over = threading.Event()
        self._completed = False
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    @contextlib.contextmanager
    def ranks(self) -> Iterator["Ranks"]:
        from tui_trainer.engine.compute.devices import choose_device
        from tui_trainer.engine.parallel.distributed import host_store, joined
        from tui_trainer.launch.process.system import watch_rank

        peers, place, config = self._peers, self._peers.place, self._claim.config
        minutes = config.settings.distributed.timeout_minutes
        choose_device(config, place.local_rank)
        self._reporter.activity = "starting the ranks"
        store = host_store(place, minutes)
        text = None if config.has_live_objects else config.to_yaml()
        claim, launch = self._claim, self._reporter.status().launch
        peers.assign(
            Assignment(claim.folder.path, text, config.settings.seed or 0, claim.start, store.port, launch)
        )
        if not peers.wait_until(Ready(), max(60 * minutes, 120)):
            raise RankGone("timed out")
        with joined(config, place, store, self._check) as ranks, contextlib.ExitStack() as cleanup:
            self._reporter.say(f"training on {place.size} ranks")
            if config.settings.log.system:
                cleanup.callback(watch_rank(ranks, self._publish))
            yield ranks
        self._completed = True
        peers.wait_until(Done(), _PARTING_SECONDS)

    def blame(self, own: Failure | None) -> Failure | None:
        """What really ended the launch, if this rank's `own` failure only follows from it."""
        if own is not None and not own.is_secondary:
            return None
        if (cause := self._peers.cause(0 if own is None else _NEWS_SECONDS)) is not None:
            rank, failure = cause
            ending = failure.ending._replace(reason=f"rank {rank}: {failure.ending.reason}")
            return Failure(ending, failure.trace and f"rank {rank}: {failure.trace}")
        symptoms = [failure.ending.reason for failure in self._peers.failures.values()]
        symptoms += [] if own is None else [str(own.error)]
        if any(re.search("timed out|timeout", words, re.IGNORECASE) for words in symptoms):
            minutes = self._claim.config.settings.distributed.timeout_minutes
            reason = f"a rank did not answer within {minutes:g} minutes (distributed.timeout_minutes)"
            return Failure(failed(reason))
        return Failure(failed(f"the ranks lost touch: {symptoms[0]}")) if symptoms else None

    def close(self, ending: Ending) -> None:
        """Ends the followers, unless a launcher's may have another launch to come, and logs their errors."""
        self._over.set()
        peers = self._peers
        if not (self._completed and peers.place.by_launcher):
            peers.shut_down(Shutdown(ending.exit_code))
            peers.close(_PARTING_SECONDS if self._completed else 1.0)
        told = {ending.reason}
        for rank, failure in peers.failures.items():
            reason = failure.ending.reason
            is_refused_alike = (
                failure.trace is None and failure.ending.exit_code == ending.exit_code != FAILED
            )
            if not (failure.is_secondary or is_refused_alike or any(reason in earlier for earlier in told)):
                told.add(reason)
                self._reporter.say(f"rank {rank}: {failure.trace or reason}", "error")

    def _check(self) -> None:
        if self._peers.is_broken:
            raise RankGone

    def _publish(self, own: RankReading) -> None:
        readings = self._peers.readings | {0: own}
        if len(readings) == self._peers.place.size and not self._over.is_set():
            self._reporter.emit(events.Ranks(ranks=[readings[rank] for rank in sorted(readings)]))

    def _watch(self) -> None:
        """Once the other followers have gone too, the collective that rank 0 waits in breaks."""
        peers = self._peers
        while not peers.failures:
            if self._over.wait(_ROUND_SECONDS):
                return
        cause = peers.cause(_NEWS_SECONDS)
        peers.shut_down(Shutdown(FAILED if cause is None else cause[1].ending.exit_code))
        if not self._over.wait(_NEWS_SECONDS):
            from tui_trainer.engine.parallel.distributed import abort

            threading.Thread(target=abort, daemon=True).start()
            if not self._over.wait(_GRACE_SECONDS - _NEWS_SECONDS):
                self._give_up(failed("a rank has failed"))
