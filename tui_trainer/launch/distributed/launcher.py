"""A command that torchrun or srun started on every rank. Rank 0 carries it out, and the others follow."""

import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tui_trainer.config import Config, Reach, diff, load_config, reach
from tui_trainer.config.schema import DistributedSettings
from tui_trainer.errors import Refusal
from tui_trainer.launch.distributed.connection import Connection, Printed, Shutdown
from tui_trainer.launch.distributed.follower import Follower
from tui_trainer.launch.distributed.leader import Peers
from tui_trainer.launch.process.capture import OutputCapture
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.resolve.choosing import Request, is_of_environment
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.placement import Placement

_PARTING_SECONDS = 2.0


@dataclass(frozen=True)
class Greeting:
    """What a rank was asked to do."""

    rank: int
    size: int
    host: str
    terms: dict[str, Any]  # its flags, and its config by dotted key
    refusal: str | None


def take_part(
    place: Placement, request: Request, lead: Callable[[], Shutdown], *, restore_signals: bool
) -> Shutdown:
    """Rank 0 calls `lead`, which may hold any number of launches. All ranks return what it returns."""
    from tui_trainer.launch.distributed import rendezvous  # loads torch

    config, refusal = None, None
    try:
        config = load_config(request.sources, request.overrides) if request.sources else None
    except Refusal as error:
        refusal = str(error)
    minutes = (DistributedSettings() if config is None else config.settings.distributed).timeout_minutes
    greeting = Greeting(place.rank, place.size, socket.gethostname(), _terms(request, config), refusal)
    if place.rank:
        line = rendezvous.find_leader(place, minutes)
        line.send(greeting)
        return _follow(place, line, config, restore_signals)
    lines, greetings = {}, {0: greeting}
    with contextlib.closing(rendezvous.receive_followers(place, minutes)) as arrivals:
        for line, theirs in arrivals:
            lines[theirs.rank], greetings[theirs.rank] = line, theirs
            if len(greetings) == place.size:
                break
    peers = Peers(place, lines, lambda rank: f"its process on {greetings[rank].host} vanished")
    Peers.of_launcher, shutdown = peers, Shutdown(FAILED)
    try:
        _check_greetings(greetings, minutes)
        shutdown = lead()
    except Refusal as refusal:
        shutdown = Shutdown(refusal.exit_code)
        raise
    finally:
        Peers.of_launcher = None
        peers.shut_down(shutdown)
        peers.close(_PARTING_SECONDS)
    return shutdown


def _follow(place: Placement, line: Connection, config: Config | None, restore_signals: bool) -> Shutdown:
    follower, capture = Follower(place, line, config), OutputCapture()

    def pass_on(data: bytes, is_error: bool) -> None:
        with contextlib.suppress(OSError):
            os.write(capture.err if is_error else capture.out, data)

    capture.on_bytes, capture.on_lines = pass_on, lambda lines: line.send(Printed(lines))
    with SignalHandler(restore=restore_signals) as signals, capture:
        signals.send, follower.before_reporting = follower.send, capture.drain
        shutdown = follower.serve()
        follower.before_reporting = lambda: None
    if shutdown is None:  # so the run's log may have nothing on it
        own = follower.failure if follower.failure and not follower.failure.is_secondary else None
        words = (
            "ends, since rank 0 has vanished" if own is None else f"failed: {own.trace or own.ending.reason}"
        )
        pass_on(f"error: rank {place.rank} {words}\n".encode(errors="backslashreplace"), True)
    capture.release()
    line.close()
    return shutdown or Shutdown(FAILED)


def _terms(request: Request, config: Config | None) -> dict[str, Any]:
    flags = {"--run-dir": request.run_dir, "--resume": request.resume, "--fresh": request.fresh}
    settings = {"the overrides": " ".join(request.overrides)} if config is None else config.flat
    return {name: str(value) for name, value in flags.items()} | settings


def _check_greetings(greetings: dict[int, Greeting], minutes: float) -> None:
    """Tasks that were given different things to do were not meant to be one job."""
    own = greetings[0]
    if missing := [str(rank) for rank in range(own.size) if rank not in greetings]:
        raise Refusal(
            f"of {own.size} ranks, these did not appear within {minutes:g} minutes: {', '.join(missing)}"
        )
    for rank, greeting in sorted(greetings.items()):
        if greeting.refusal is not None:
            raise Refusal(f"rank {rank}: {greeting.refusal}" if rank else greeting.refusal)
    for rank, greeting in greetings.items():
        for change in diff(own.terms, greeting.terms):
            if not (is_of_environment(change) and reach(change) is Reach.RELAUNCH):
                raise Refusal(
                    f"the ranks of one job need one command, but {change.key} is {change.old} on rank 0 and "
                    f"{change.new} on rank {rank}. For independent srun tasks, leave MASTER_ADDR unset."
                )
