"""The command as on a Mac: without what only Linux has, and with loader workers that are spawned.

Each worker imports this file anew, and so lacks the same.
"""

import fcntl
import multiprocessing
import os
import socket
import sys

from tui_trainer.run import linux

linux.IS_LINUX = False
for module in (os, fcntl, socket):
    for name in ("sched_getaffinity", "F_SETPIPE_SZ", "TCP_KEEPIDLE", "TCP_USER_TIMEOUT"):
        vars(module).pop(name, None)

if __name__ == "__main__":
    from tui_trainer.cli.main import main

    multiprocessing.set_start_method(os.environ.get("START_METHOD", "spawn"))
    sys.exit(main())
