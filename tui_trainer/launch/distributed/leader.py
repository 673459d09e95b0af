"""Rank 0's side of one launch with several ranks."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tui_trainer.config import Config
from tui_trainer.launch.distributed.connection import (
    Assignment,
    Done,
    RankGone,
    Ready,
    Shutdown,
    is_secondary,
    is_timeout,
)
from tui_trainer.launch.distributed.launcher import launchers_peers
from tui_trainer.launch.distributed.peers import Peers, SpawnedPeers
from tui_trainer.launch.failures import Failure
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.run import events
from tui_trainer.run.outcome import FAILED, Ending, failed
from tui_trainer.run.placement import slurm_task_of
from tui_trainer.run.write.reporter import Reporter

if TYPE_CHECKING:
    from tui_trainer.engine.parallel.ranks import Ranks

_NEWS_SECONDS = 3.0  # a collective may break before the connection tells why
_GRACE_SECONDS = 10.0  # for the engine to notice by itself, and to finish a checkpoint that is under way
_PARTING_SECONDS = 10.0
_ROUND_SECONDS = 0.1


def find_peers(config: Config, reporter: Reporter) -> Peers | None:
    """The launcher's followers, or new ones, or None for a process on its own."""
    devices = config.settings.devices
    count = len(devices) if isinstance(devices, list) else devices
    if (peers := launchers_peers()) is not None:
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
        self, peers: Peers, claim: Claim, reporter: Reporter, give_up: Callable[[Ending], None]
    ) -> None:
        """`give_up` is called if a rank has failed and the engine does not notice."""
        self._peers, self._claim, self._reporter, self._give_up = peers, claim, reporter, give_up
        self._over = threading.Event()
        self._completed = False
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    @contextlib.contextmanager
    def ranks(self) -> Iterator["Ranks"]:
        from tui_trainer.engine.compute.hardware import choose_device
        from tui_trainer.engine.parallel.joining import host_store, joined
        from tui_trainer.launch.distributed.rendezvous import listen
        from tui_trainer.launch.process.system import watch_rank

        peers, place, config = self._peers, self._peers.place, self._claim.config
        minutes = config.settings.distributed.timeout_minutes
        choose_device(config, place.local_rank)
        self._reporter.activity = "starting the ranks"
        store = host_store(listen(place), place.leader_address, minutes)
        text = None if config.has_live_objects else config.to_yaml()
        peers.assign(
            Assignment(
                self._claim.folder.path, text, config.settings.seed or 0, self._claim.origin, store.port
            )
        )
        if not peers.wait_until(Ready(), max(60 * minutes, 120)):
            raise RankGone("timed out")
        with joined(config, place, store, self._check) as group, contextlib.ExitStack() as cleanup:
            self._reporter.say(f"training on {place.size} ranks")
            if config.settings.log.system:
                cleanup.callback(watch_rank(group, self._publish))
            yield group
        self._completed = True
        peers.wait_until(Done(), _PARTING_SECONDS)

    def blame(self, error: BaseException | None) -> Failure | None:
        """What really ended the launch, if `error` only follows from it."""
        if error is not None and not is_secondary(error):
            return None
        if (cause := self._peers.cause(0 if error is None else _NEWS_SECONDS)) is not None:
            rank, failure = cause
            ending = failure.ending._replace(reason=f"rank {rank}: {failure.ending.reason}")
            return Failure(ending, failure.trace and f"rank {rank}: {failure.trace}")
        symptoms = [failure.ending.reason for failure in self._peers.failures.values()]
        symptoms += [] if error is None else [str(error)]
        if any(map(is_timeout, symptoms)):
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

    def _publish(self, own: events.RankReading) -> None:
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
            from tui_trainer.engine.parallel.joining import abort

            threading.Thread(target=abort, daemon=True).start()
            if not self._over.wait(_GRACE_SECONDS - _NEWS_SECONDS):
                self._give_up(failed("a rank has failed"))
