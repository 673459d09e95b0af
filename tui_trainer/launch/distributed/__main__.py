"""A follower that `devices: N` started. Its arguments are its rank, their number, and its socket."""

import atexit
import os
import signal
import socket
import sys

from tui_trainer.launch.distributed.connection import Connection
from tui_trainer.launch.distributed.follower import Follower
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.run.linux import die_with_parent
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.placement import Placement
from tui_trainer.run.signals import TO_THE_RUN


def main() -> None:
    die_with_parent(True)
    rank, size, descriptor = map(int, sys.argv[1:])
    follower = Follower(Placement(rank, size, rank, size), Connection(socket.socket(fileno=descriptor)))
    with SignalHandler(restore=False) as signals:
        signals.send = follower.send
        signal.pthread_sigmask(signal.SIG_UNBLOCK, TO_THE_RUN)
        shutdown = follower.serve()
    atexit._run_exitfuncs()
    os._exit(FAILED if shutdown is None else shutdown.exit_code)  # the engine may be stuck in a collective


if __name__ == "__main__":
    main()
