"""Opens a port on rank 0, for other machines only if the job has any."""

import socket

from tui_trainer.run.placement import LOOPBACK, Placement


def listen(place: Placement, port: int = 0) -> socket.socket:
    if place.on_loopback or not socket.has_dualstack_ipv6():
        return socket.create_server((LOOPBACK if place.on_loopback else "", port), backlog=socket.SOMAXCONN)
    return socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
    )
