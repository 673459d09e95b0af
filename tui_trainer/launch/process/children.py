"""Small Python processes that work beside the trainer."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tui_trainer
from tui_trainer.run import signals

# Python's own modules come first on the path, or a user's types.py would hide one.
_PROGRAM = """# tui-trainer
import sys, time
time.sleep(float(sys.argv[2]))
sys.path += sys.argv[3:]
import importlib, site
site.main()
importlib.import_module(sys.argv[1]).main()
"""


def start_python(
    module: str, stdin: int, shared: Sequence[int] = (), idle_seconds: float = 0.0
) -> "subprocess.Popen[bytes]":
    """Calls the module's `main`. The process prints nothing, and signals to the whole job pass it by."""
    ours = Path(tui_trainer.__file__).parents[1]
    path = [os.path.abspath(entry) for entry in sys.path if entry]  # noqa: PTH100 (links stay)
    path.sort(key=lambda entry: not entry.endswith("-packages"))
    path.insert(0, str(ours))
    with signals.blocked((*signals.TO_THE_RUN, *signals.TO_A_SCRIPT)):
        return subprocess.Popen(
            [sys.executable, "-S", "-P", "-c", _PROGRAM, module, str(idle_seconds), *path],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=shared,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            start_new_session=True,
        )
