"""The trainer's end: starts the uploader, passes on its trouble, and waits a little for it at the end."""

import contextlib
import math
import multiprocessing
import os
import shlex
import signal
import sys
import time
from typing import Literal, NamedTuple

from tui_trainer.run.events import Event, State, StateChanged
from tui_trainer.run.folder import RunFolder
from tui_trainer.sinks.base import RunInfo, Sink

_LAST_SECONDS = 30.0
_LAST_SECONDS_IF_INTERRUPTED = 10.0  # a scheduler is about to kill us, and the next launch sends the rest
_SILENT_SECONDS = {"starting": math.inf, "working": 10.0, "failing": 3.0}
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the uploader tries again itself, and says so
}


class Upload(NamedTuple):
    """The first message to the uploader. The second and last is the state in which the run ended."""

    folder: RunFolder
    info: RunInfo
    uri: str | None
    experiment: str | None


class Report(NamedTuple):
    """From the uploader."""

    kind: Literal["starting", "working", "failing", "done"]
    cause: str | None = None  # of its failing


class Mlflow(Sink):
    """It tells the uploader what to do through a socket, as a command line would show a password to all."""

    closing_seconds = _LAST_SECONDS + 5

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._state: State = "failed"
        self._report = Report("starting")  # the newest

    def open(self) -> None:
        self._link, theirs = multiprocessing.Pipe()
        # `Popen` would hang if a loader worker were forked while it waits for its own pipe to close.
        self._pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", "tui_trainer.sinks.mlflow.uploader"],
            {"MLFLOW_HTTP_REQUEST_TIMEOUT": "30", **os.environ, **_ENVIRONMENT},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)),
            ],
            setpgroup=0,  # a signal to the trainer's group must leave it time to send the rest
        )
        theirs.close()
        self._tell(self._upload)

    def handle(self, event: Event) -> None:
        if isinstance(event, StateChanged):
            self._state = event.state

    def flush(self) -> None:
        while self._listen(0):
            pass
        cause = self._report.cause
        self.alert(cause and f"MLflow is behind, and training goes on: {cause}")

    def close(self) -> None:
        patience = _LAST_SECONDS_IF_INTERRUPTED if self._state == "interrupted" else _LAST_SECONDS
        cause = self.finish(self._state, patience)
        advice = f"Send the rest with: tui-trainer sync {shlex.quote(str(self._upload.folder))}"
        self.alert(cause and f"MLflow does not have all of this run: {cause}. {advice}")

    def finish(self, state: State, seconds: float | None) -> str | None:
        """Waits for the rest to be sent, for None as long as it takes. Returns the cause if it was not."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        try:
            self._tell(state)
            while (left := deadline - time.monotonic()) > 0:
                patience = None if seconds is None else min(left, _SILENT_SECONDS[self._report.kind])
                if not self._listen(patience) or self._report.kind != "working":
                    break
        finally:
            self._link.close()
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        return None if self._report.kind == "done" else self._report.cause or "sending took too long"

    def _tell(self, message: Upload | State) -> None:
        with contextlib.suppress(OSError):  # `_listen` finds that it is gone
            self._link.send(message)

    def _listen(self, seconds: float | None) -> bool:
        """False if no report came in time, or none ever will."""
        try:
            if has_come := self._link.poll(seconds):
                self._report = self._link.recv()
            return has_come
        except (EOFError, OSError):
            self._report = Report("failing", self._report.cause or "the uploading process has died")
            return False


def send_the_rest(upload: Upload, state: State) -> str | None:
    """For a run that has ended. Takes as long as the server needs, and returns the cause if it fails."""
    (sink := Mlflow(upload)).open()
    return sink.finish(state, None)
