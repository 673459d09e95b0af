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
_SILENT_SECONDS = {"ready": 10.0, "working": 10.0, "failing": 3.0}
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

    kind: Literal["ready", "working", "failing", "done"]
    cause: str = ""


class Uploader:
    """The process. It is told what to do through a socket, as a command line would show a password to all."""

    def __init__(self, upload: Upload) -> None:
        self.report: Report | None = None  # the newest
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
        self._tell(upload)

    def _tell(self, message: Upload | State) -> None:
        with contextlib.suppress(OSError):  # `listen` finds that it is gone
            self._link.send(message)

    def listen(self, seconds: float | None) -> bool:
        """False if no report came in time, or none ever will."""
        try:
            if not self._link.poll(seconds):
                return False
            self.report = self._link.recv()
        except (EOFError, OSError):
            if self.report is None or self.report.kind in ("ready", "working"):
                self.report = Report("failing", "the uploading process has died")
            return False
        return True

    def finish(self, state: State, seconds: float | None) -> str | None:
        """Waits for the rest to be sent, for None as long as it takes. Returns the cause if it was not."""
        deadline = time.monotonic() + (seconds or 0)
        try:
            self._tell(state)
            while seconds is None or (left := deadline - time.monotonic()) > 0:
                silence = _SILENT_SECONDS[self.report.kind] if self.report else math.inf
                if not self.listen(None if seconds is None else min(left, silence)):
                    break
                if self.report is not None and self.report.kind in ("failing", "done"):
                    break
        finally:
            self._link.close()
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        if self.report == Report("done"):
            return None
        return (self.report and self.report.cause) or "sending took too long"


class Mlflow(Sink):
    closing_seconds = _LAST_SECONDS + 5

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._uploader: Uploader | None = None
        self._state: State = "failed"

    def handle(self, event: Event) -> None:
        if self._uploader is None:
            self._uploader = Uploader(self._upload)
        if isinstance(event, StateChanged):
            self._state = event.state

    def flush(self) -> None:
        if self._uploader is None:
            return
        while self._uploader.listen(0):
            pass
        report = self._uploader.report
        cause = report.cause if report else ""  # only a failing one has it
        self.trouble = f"MLflow is behind, and training goes on: {cause}" if cause else None

    def close(self) -> None:
        if self._uploader is not None:
            patience = _LAST_SECONDS_IF_INTERRUPTED if self._state == "interrupted" else _LAST_SECONDS
            cause = self._uploader.finish(self._state, patience)
            advice = f"Send the rest with: tui-trainer sync {shlex.quote(str(self._upload.folder))}"
            self.trouble = cause and f"MLflow does not have all of this run: {cause}. {advice}"


def send_the_rest(upload: Upload, state: State) -> str | None:
    """For a run that has ended. Takes as long as the server needs, and returns the cause if it fails."""
    return Uploader(upload).finish(state, None)
