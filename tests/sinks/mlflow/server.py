"""A real MLflow server on loopback, read through its REST API."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request

from tests.support.process import wait_for

# Nothing leaves this machine.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


class Server:
    def __init__(self, directory):
        self._directory, self._process = directory, None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self._port}"

    def start(self):
        if self._process is not None:
            return
        options = ["--host", "127.0.0.1", "--port", str(self._port), "--workers", "1"]
        with (self._directory / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///db", *options],
                cwd=self._directory,
                env=os.environ | ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(self._answers, "the MLflow server", 240)

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        if self._process is not None:
            self.signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def runs(self, experiment):
        experiments = self._ask("experiments/search", max_results=100)["experiments"]
        ids = [one["experiment_id"] for one in experiments if one["name"] == experiment]
        return self._ask("runs/search", {"experiment_ids": ids}).get("runs", []) if ids else []

    def points(self, run, name):
        found = self._ask(
            "metrics/get-history", run_id=run["info"]["run_id"], metric_key=name, max_results=25000
        )
        return sorted((int(one["step"]), float(one["value"])) for one in found.get("metrics", []))

    def files(self, run):
        (root,) = self._directory.glob(f"mlartifacts/*/{run['info']['run_id']}/artifacts")
        return {str(file.relative_to(root)): file.read_text(encoding="utf-8") for file in root.rglob("*.txt")}

    def _answers(self):
        assert self._process.poll() is None, (self._directory / "server.log").read_text()
        try:
            return self._ask("experiments/search", max_results=1)
        except OSError:
            return False

    def _ask(self, path, body=None, **query):
        request = urllib.request.Request(
            f"{self.uri}/api/2.0/mlflow/{path}?{urllib.parse.urlencode(query)}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)
