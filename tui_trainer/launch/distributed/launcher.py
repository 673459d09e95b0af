"""A command that torchrun or srun started on every rank. Rank 0 carries it out, and the others follow."""

import contextlib
import hmac
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tui_trainer.config import Config, Reach, diff, load_config, reach
from tui_trainer.config.sections import DistributedSettings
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
_KEY = "tui-trainer/connections"
_HANDSHAKE_SECONDS = 10.0
_POLL_SECONDS = 0.1
_stores: dict[Placement, Any] = {}  # a script may call `fit` several times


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
    config, refusal = None, None
    try:
        config = load_config(request.sources, request.overrides) if request.sources else None
    except Refusal as error:
        refusal = str(error)
    minutes = (DistributedSettings() if config is None else config.settings.distributed).timeout_minutes
    greeting = Greeting(place.rank, place.size, socket.gethostname(), _terms(request, config), refusal)
    if place.rank:
        line = _find_leader(place, minutes)
        line.send(greeting)
        return _follow(place, line, config, restore_signals)
    greetings = {0: greeting}
    lines = _receive_followers(place, minutes, greetings)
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


def _receive_followers(
    place: Placement, minutes: float, greetings: dict[int, Greeting]
) -> dict[int, Connection]:
    """Adds each one's greeting, until all are there or the time is up."""
    store, deadline = _store(place, minutes), time.monotonic() + 60 * minutes
    token, lines = secrets.token_hex(16), {}
    with place.listen() as listener:
        store.set(_KEY, json.dumps([listener.getsockname()[1], token]))
        try:
            while len(greetings) < place.size and (left := deadline - time.monotonic()) > 0:
                listener.settimeout(left)
                with contextlib.suppress(OSError):
                    connection, _ = listener.accept()
                    if _shake_hands(connection, token, leads=True):
                        line = Connection(connection)
                        if (theirs := line.receive()) is not None:
                            lines[theirs.rank], greetings[theirs.rank] = line, theirs
        finally:
            store.delete_key(_KEY)
    return lines


def _find_leader(place: Placement, minutes: float) -> Connection:
    """After a restart the store may still name the rank 0 before, so a failed call is tried again."""
    store, deadline = _store(place, minutes), time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        with _explaining_errors(place), contextlib.suppress(OSError):
            # Unlike `get`, this does not wait, and rank 0 may delete the key at any time.
            if entry := store.compare_set(_KEY, "?", "?").strip(b"?"):
                port, token = json.loads(entry)
                connection = socket.create_connection((place.leader_address, port), _HANDSHAKE_SECONDS)
                if _shake_hands(connection, token, leads=False):
                    return Connection(connection)
        time.sleep(_POLL_SECONDS)
    raise Refusal(f"rank 0 did not appear on {place.host} within {minutes:g} minutes")


def _shake_hands(connection: socket.socket, token: str, *, leads: bool) -> bool:
    """Each side shows its half of the token, the caller first. Otherwise the connection is closed."""
    callers, leaders = token[:16].encode(), token[16:].encode()
    connection.settimeout(_HANDSHAKE_SECONDS)
    with contextlib.suppress(OSError):
        if not leads:
            connection.sendall(callers)
        shown = b""
        while len(shown) < 16 and (more := connection.recv(16 - len(shown))):
            shown += more
        if hmac.compare_digest(shown, callers if leads else leaders):
            connection.sendall(leaders if leads else b"")
            return True
    connection.close()
    return False


def _store(place: Placement, minutes: float) -> Any:
    """Torch's key-value store, in which rank 0 leaves word of its port."""
    import torch.distributed as dist

    from tui_trainer.engine.parallel.distributed import find_store, host_store

    assert place.port is not None
    # Torchrun's agent has one there already, and so has a script that made its own process group.
    is_served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or dist.is_initialized()
    if place not in _stores:
        with _explaining_errors(place):
            if is_served or place.rank:
                host = place.host if is_served else place.leader_address
                _stores[place] = find_store(host, place.port, minutes)
            else:
                _stores[place] = host_store(place, minutes, place.port)
    return _stores[place]


@contextlib.contextmanager
def _explaining_errors(place: Placement) -> Iterator[None]:
    from torch.distributed import DistError

    try:
        yield
    except (OSError, DistError) as error:
        why = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise Refusal(
            f"the ranks cannot meet at {place.host}:{place.port} (MASTER_ADDR and MASTER_PORT): {why}"
        ) from None
