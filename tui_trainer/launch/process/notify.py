"""Sends word of a run through Apprise, from a process of its own.

So no service can hold up the trainer, and what Apprise logs or raises, which may show a URL, goes nowhere.
The URLs reach that process through its standard input.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from tui_trainer.launch.process.children import start_python
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.status import Status

_PATIENCE_SECONDS = 10.0  # of a launch that has ended; the message may still get through after that
_LONGEST_SECONDS = 60
_UNKNOWN_URL = 100  # the exit code, plus the URL's index
_KINDS = {"finished": "success", "stalled": "warning"}


class _Letter(msgspec.Struct):
    urls: Sequence[str]
    message: dict[str, str] | None = None  # without one, the URLs are only checked
    folder: bytes = b""


class Sending:
    def __init__(self, letter: _Letter) -> None:
        """Raises OSError."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = start_python(__name__, theirs.fileno())
            ours.sendall(msgspec.json.encode(letter))
        threading.Thread(target=self._process.wait, name="notify", daemon=True).start()  # leaves no zombie

    def wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_PATIENCE_SECONDS)
        return None


def first_unknown(urls: Sequence[str]) -> int | None:
    """The index of a URL that Apprise cannot use. It calls no service."""
    code = Sending(_Letter(urls)).wait() or 0
    return code - _UNKNOWN_URL if code >= _UNKNOWN_URL else None


def send(urls: Sequence[str], event: str, folder: RunFolder, status: Status) -> Sending:
    """Returns at once. A failure is told in the run's log."""
    state = "stalled" if event == "stalled" else status.state
    place = "" if status.of_sweep else f" at step {status.step}"
    place += f" of {status.member}" if status.member else ""
    lines = [f"{state}{place}" + (f": {status.reason}" if status.reason else "")]
    mean = f"mean/{status.monitor}"
    if mean in status.metrics:
        lines.append(f"{mean} {text.number(status.metrics[mean])}")
    elif (best := status.best) is not None:
        lines.append(f"best {best.name} {text.number(best.value)}" + (place and f" at step {best.step}"))
    lines.append(f"{folder.path} on {status.host}")
    message = {
        "title": text.printable(f"{status.name}: {state}"),
        "body": text.printable("\n".join(lines)),
        "notify_type": _KINDS.get(event, "failure"),
    }
    return Sending(_Letter(urls, message, os.fsencode(folder.path)))


def add_to_log(folder: RunFolder, level: str, words: str) -> None:
    """From another process than the run's own."""
    with contextlib.suppress(OSError), folder.log.open("a", encoding="utf-8") as log:
        log.write(text.printable(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {level} {words}\n"))


def main() -> None:
    signal.alarm(_LONGEST_SECONDS)
    letter = msgspec.json.decode(sys.stdin.buffer.read(), type=_Letter)
    import apprise

    def deliver(index: int, service: apprise.Apprise) -> None:
        with contextlib.suppress(Exception):
            if service.notify(**(letter.message or {})):  # type: ignore[arg-type]
                return
        words = f"notify.urls: the service of URL {index + 1} did not take the message"
        add_to_log(RunFolder(Path(os.fsdecode(letter.folder))), "WARNING", words)

    services = [apprise.Apprise(url) for url in letter.urls]
    if letter.message is not None:
        with ThreadPoolExecutor(len(services)) as pool:  # so that one which hangs holds up no other
            list(pool.map(deliver, range(len(services)), services))
    elif not all(services):
        sys.exit(_UNKNOWN_URL + min([*map(bool, services)].index(False), _UNKNOWN_URL))
