"""Rank 0's side of one launch with several ranks."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tui_trainer.config import Config
from tui_trainer.launch.distributed.crew import Crew
from tui_trainer.launch.distributed.echoes import RankGone, is_echo, is_time_out
from tui_trainer.launch.distributed.launcher import launchers_crew
from tui_trainer.launch.distributed.lifeline import Dismissal, Done, Failure, Order, Ready
from tui_trainer.launch.distributed.listening import listen
from tui_trainer.launch.distributed.readings import take_readings
from tui_trainer.launch.distributed.spawning import OwnCrew
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.run import events
from tui_trainer.run.outcome import FAILED, Ending
from tui_trainer.run.placement import slurm_task_of
from tui_trainer.run.write.reporter import Reporter

if TYPE_CHECKING:
    from tui_trainer.engine.parallel.ranks import Ranks

_NEWS_SECONDS = 3.0  # a collective may break before the lifeline tells why
_GRACE_SECONDS = 10.0  # for the engine to notice by itself, and to finish a checkpoint that is under way
_PARTING_SECONDS = 10.0
_ROUND_SECONDS = 0.1


def find_crew(config: Config, reporter: Reporter) -> Crew | None:
    """The launcher's followers, or new ones, or None for a process on its own."""
    devices = config.settings.devices
    count = len(devices) if isinstance(devices, list) else devices
    if (crew := launchers_crew()) is not None:
        if devices != 1 and crew.place.local_size not in (None, count):
            raise config.error(
                "devices", f"asks for {count} ranks, but the launcher started {crew.place.local_size} here"
            )
        return crew
    if (task := slurm_task_of()) is not None:
        reporter.say(f"srun's {task[1]} tasks are independent of each other, as MASTER_ADDR is not set")
    if count > 1 and config.has_live_objects:
        raise config.error(
            "devices",
            "starts further processes, and live objects cannot be handed to those. "
            "Name them by `_target_`, or run the script under torchrun",
        )
    return OwnCrew(count) if count > 1 else None


class Lead:
    def __init__(
        self, crew: Crew, claim: Claim, reporter: Reporter, give_up: Callable[[Ending], None]
    ) -> None:
        """`give_up` is called if a rank has failed and the engine does not notice."""
        self._crew, self._claim, self._reporter, self._give_up = crew, claim, reporter, give_up
        self._over = threading.Event()
        self._completed = False
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    @contextlib.contextmanager
    def ranks(self) -> Iterator["Ranks"]:
        from tui_trainer.engine.compute.hardware import choose_device
        from tui_trainer.engine.parallel.joining import host_store, joined

        crew, place, config = self._crew, self._crew.place, self._claim.config
        minutes = config.settings.distributed.timeout_minutes
        choose_device(config, place.local_rank)
        self._reporter.activity = "starting the ranks"
        store = host_store(listen(place), place.leader_address, minutes)
        text = None if config.has_live_objects else config.to_yaml()
        crew.order(
            Order(self._claim.folder.path, text, config.settings.seed or 0, self._claim.origin, store.port)
        )
        if not crew.wait_until(Ready(), max(60 * minutes, 120)):
            raise RankGone("timed out")
        with joined(config, place, store, self._check) as group, contextlib.ExitStack() as cleanup:
            self._reporter.say(f"training on {place.size} ranks")
            if config.settings.log.system:
                cleanup.callback(take_readings(group, self._publish))
            yield group
        self._completed = True
        crew.wait_until(Done(), _PARTING_SECONDS)

    def blame(self, error: BaseException | None) -> Failure | None:
        """What really ended the launch, if `error` is only the echo of it."""
        if error is not None and not is_echo(error):
            return None
        if (cause := self._crew.cause(0 if error is None else _NEWS_SECONDS)) is not None:
            rank, failure = cause
            ending = failure.ending._replace(reason=f"rank {rank}: {failure.ending.reason}")
            return Failure(ending, failure.trace and f"rank {rank}: {failure.trace}")
        echoes = [failure.ending.reason for failure in self._crew.failures.values()]
        echoes += [] if error is None else [str(error)]
        if any(map(is_time_out, echoes)):
            minutes = self._claim.config.settings.distributed.timeout_minutes
            reason = f"a rank did not answer within {minutes:g} minutes (distributed.timeout_minutes)"
            return Failure(Ending("failed", reason, FAILED))
        return Failure(Ending("failed", f"the ranks lost touch: {echoes[0]}", FAILED)) if echoes else None

    def close(self, ending: Ending) -> None:
        """Ends the followers, unless a launcher's may have another launch to come, and logs their errors."""
        self._over.set()
        crew = self._crew
        if not (self._completed and crew.place.by_launcher):
            crew.dismiss(Dismissal(ending.exit_code))
            crew.close(_PARTING_SECONDS if self._completed else 1.0)
        told = {ending.reason}
        for rank, failure in crew.failures.items():
            reason = failure.ending.reason
            is_refused_alike = (
                failure.trace is None and failure.ending.exit_code == ending.exit_code != FAILED
            )
            if not (failure.is_echo or is_refused_alike or any(reason in earlier for earlier in told)):
                told.add(reason)
                self._reporter.say(f"rank {rank}: {failure.trace or reason}", "error")

    def _check(self) -> None:
        if self._crew.is_broken:
            raise RankGone

    def _publish(self, own: events.RankReading) -> None:
        readings = self._crew.readings | {0: own}
        if len(readings) == self._crew.place.size and not self._over.is_set():
            self._reporter.emit(events.Ranks(ranks=[readings[rank] for rank in sorted(readings)]))

    def _watch(self) -> None:
        """Once the other followers have gone too, the collective that rank 0 waits in breaks."""
        crew = self._crew
        while not crew.failures:
            if self._over.wait(_ROUND_SECONDS):
                return
        cause = crew.cause(_NEWS_SECONDS)
        crew.dismiss(Dismissal(FAILED if cause is None else cause[1].ending.exit_code))
        if not self._over.wait(_NEWS_SECONDS):
            from tui_trainer.engine.parallel.joining import abort

            threading.Thread(target=abort, daemon=True).start()
            if not self._over.wait(_GRACE_SECONDS - _NEWS_SECONDS):
                self._give_up(Ending("failed", "a rank has failed", FAILED))
