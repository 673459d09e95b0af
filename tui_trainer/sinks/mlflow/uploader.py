"""The uploading process. Its standard input is a socket to the trainer, and it never outlives that."""

import contextlib
import hashlib
import json
import os
import re
import textwrap
import threading
from collections.abc import Callable
from concurrent import futures
from multiprocessing.connection import Connection
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from tui_trainer.run.text import printable
from tui_trainer.sinks.mlflow.backlog import Backlog, UploadState, read_state, write_state
from tui_trainer.sinks.mlflow.sink import Report, Upload

_ROUND_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 30.0
_ID_TAG = "tui_trainer_id"
_UNDONE_TAG = "undone_steps"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "lost": "KILLED"}
# The server's limits.
_MOST_IN_A_REQUEST = {"metrics": 1000, "params": 100, "tags": 100}
_LONGEST_KEY, _LONGEST_VALUE, _LONGEST_TAG = 250, 500, 5000
_LONGEST_FOLDER = 60  # characters, of up to four bytes each


class RemoteRun:
    """After any of its methods has failed, make a new one."""

    def __init__(self, upload: Upload, answered: Callable[[], None]) -> None:
        self._upload, self._answered = upload, answered
        self._client = MlflowClient(upload.uri)
        state = read_state(upload.folder)
        run = self._known_run(state.run_id) or self._new_run()
        answered()
        self._id = run.info.run_id
        if self._id != state.run_id:
            write_state(upload.folder, state := UploadState(self._id))
        if run.info.status != "RUNNING":
            self._client.update_run(self._id, status="RUNNING")
        self._send_config(run)
        self._backlog = Backlog(upload.folder, state)
        self._undone_steps = run.data.tags.get(_UNDONE_TAG, "")

    def catch_up(self) -> None:
        for points in self._backlog.batches():
            keys = {name: _key(name) for name in {point.name for point in points}}
            self._send("metrics", [Metric(keys[point.name], *point[1:]) for point in points])
        if (undone := textwrap.shorten(self._backlog.undone_steps, _LONGEST_TAG)) != self._undone_steps:
            self._send("tags", [RunTag(_UNDONE_TAG, undone)])
            self._undone_steps = undone

    def send_samples(self) -> None:
        for sample in self._backlog.samples():
            file = f"samples/{_key(sample.name, _LONGEST_FOLDER)}/step-{sample.step:08d}.txt"
            self._client.log_text(self._id, printable(sample.text), file)
            self._answered()

    def end(self, state: str) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(state, "FAILED"))

    def _known_run(self, run_id: str) -> Run | None:
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run is not None and run.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Run:
        upload, client = self._upload, self._client
        name = upload.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or upload.info.name
        experiment = client.get_experiment_by_name(name)
        experiment_id = client.create_experiment(name) if experiment is None else experiment.experiment_id
        self._answered()
        # An earlier request may have made the run, although its answer never came.
        found: list[Run] = client.search_runs([experiment_id], f"tags.{_ID_TAG} = '{upload.info.id}'")
        run_name = printable(f"{upload.info.name}/{upload.folder.path.name}")
        tags = {_ID_TAG: upload.info.id}
        return found[0] if found else client.create_run(experiment_id, tags=tags, run_name=run_name)

    def _send_config(self, run: Run) -> None:
        """A parameter can never change, so a later launch's other value becomes a tag."""
        params, tags = [], []
        for name, value in self._upload.info.config.items():
            key, tag, text = _key(name), _key(f"changed.{name}"), _value(value)
            if name.startswith("log.mlflow"):  # the address may hold a password
                continue
            if key not in run.data.params:
                params.append(Param(key, text))
            elif run.data.tags.get(tag, run.data.params[key]) != text:
                tags.append(RunTag(tag, text))
        self._send("params", params)
        self._send("tags", tags)

    def _send(self, kind: str, items: list[Any]) -> None:
        most = _MOST_IN_A_REQUEST[kind]
        for start in range(0, len(items), most):
            self._client.log_batch(self._id, synchronous=True, **{kind: items[start : start + most]})
            self._answered()


def _key(name: str, longest: int = _LONGEST_KEY) -> str:
    """A name that MLflow accepts. One that had to be changed gets a mark, lest two become the same."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    key = "/".join(part if part.strip(".") and not part.startswith("..") else "_" for part in parts)
    if key == name and len(key) <= longest:
        return key
    return f"{key[: longest - 5]}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:4]}"


def _value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text)[:_LONGEST_VALUE]


def _cause(error: BaseException) -> str:
    """The innermost error says it best, and does not spell out the server's address."""
    for inner in (error.__cause__, error.__context__, *error.args):
        if isinstance(inner, BaseException):
            return _cause(inner)
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"(?<=//)[^/\s]*@", "", " ".join(text.split()))[:200]


def main(link: Connection) -> None:
    upload: Upload = link.recv()
    ending: futures.Future[str] = futures.Future()  # the state in which the run ended

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            ending.set_result(link.recv())
            link.recv()  # fails once the trainer is gone
        os._exit(0)  # the main thread may be deep in a request

    def show_progress() -> None:
        """Once the run has ended, the trainer waits only while the server answers."""
        if ending.done():
            link.send(Report("working"))

    threading.Thread(target=listen, daemon=True).start()
    link.send(Report("working"))
    remote, pause, is_last = None, 0.0, False
    while not is_last:
        is_last = ending in futures.wait([ending], pause).done
        try:
            remote = remote or RemoteRun(upload, show_progress)
            remote.catch_up()
            if is_last:
                remote.end(ending.result())
            remote.send_samples()  # last, as files go to another store, which may be out of reach
            link.send(Report("done" if is_last else "working"))
            pause = _ROUND_SECONDS
        except Exception as error:
            if is_last or not ending.done():  # otherwise there is a last try to come
                link.send(Report("failing", _cause(error)))
            remote, pause = None, min(max(1.5 * pause, 1.0), _LONGEST_RETRY_SECONDS)


if __name__ == "__main__":
    main(Connection(0))
