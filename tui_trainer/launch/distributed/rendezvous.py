"""How the ranks that torchrun or srun started find each other. Importing this loads torch."""

import contextlib
import hmac
import json
import os
import secrets
import socket
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from tui_trainer.engine.parallel.distributed import find_store, host_store
from tui_trainer.errors import Refusal
from tui_trainer.launch.distributed.connection import Connection
from tui_trainer.run.placement import LOOPBACK, Placement

_KEY = "tui-trainer/connections"
_HANDSHAKE_SECONDS = 10.0
_POLL_SECONDS = 0.1
_stores: dict[Placement, Store] = {}  # a script may call `fit` several times


def receive_followers(place: Placement, minutes: float) -> Generator[tuple[Connection, Any], None, None]:
    """Each one's line and its first message, until the time is up. The caller knows when it has them all."""
    store, deadline = _store(place, minutes), time.monotonic() + 60 * minutes
    token = secrets.token_hex(16)
    with listen(place) as listener:
        store.set(_KEY, json.dumps([listener.getsockname()[1], token]))
        try:
            while (left := deadline - time.monotonic()) > 0:
                listener.settimeout(left)
                with contextlib.suppress(OSError):
                    connection, _ = listener.accept()
                    if _shake_hands(connection, token, leads=True):
                        line = Connection(connection)
                        if (greeting := line.receive()) is not None:
                            yield line, greeting
        finally:
            store.delete_key(_KEY)


def find_leader(place: Placement, minutes: float) -> Connection:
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


def _store(place: Placement, minutes: float) -> Store:
    assert place.port is not None
    # Torchrun's agent has one there already, and so has a script that made its own process group.
    is_served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or dist.is_initialized()
    if place not in _stores:
        with _explaining_errors(place):
            if is_served or place.rank:
                _stores[place] = find_store(
                    place.host if is_served else place.leader_address, place.port, minutes
                )
            else:
                _stores[place] = host_store(listen(place, place.port), place.leader_address, minutes)
    return _stores[place]


@contextlib.contextmanager
def _explaining_errors(place: Placement) -> Iterator[None]:
    try:
        yield
    except (OSError, dist.DistError) as error:
        why = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise Refusal(
            f"the ranks cannot meet at {place.host}:{place.port} (MASTER_ADDR and MASTER_PORT): {why}"
        ) from None


def listen(place: Placement, port: int = 0) -> socket.socket:
    """Opens a port on rank 0, for other machines only if the job has any."""
    if place.on_loopback or not socket.has_dualstack_ipv6():
        return socket.create_server((LOOPBACK if place.on_loopback else "", port), backlog=socket.SOMAXCONN)
    return socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
    )
