"""A real MLflow server on loopback, behind a port that a test can close."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

import psutil
import pytest

from tests.support.commands import eventually

_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


class Mlflow(socketserver.ThreadingTCPServer):
    """orch is given `url`, which answers only while `is_up`. The tests' own reads always work."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port = port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.is_up = True
        self.loses_answers = False

    def call(self, route, **body):
        url = f"http://127.0.0.1:{self.port}/api/2.0/mlflow/{route}"
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)

    def runs(self, experiment):
        """Each run's `info`, with its params and tags, by its name."""
        found = self.call(f"experiments/get-by-name?experiment_name={experiment}")["experiment"]
        runs = self.call("runs/search", experiment_ids=[found["experiment_id"]])["runs"]
        described = {}
        for run in runs:
            pairs = {kind: run["data"].get(kind, []) for kind in ("params", "tags", "metrics")}
            values = {kind: {e["key"]: e["value"] for e in each} for kind, each in pairs.items()}
            described[run["info"]["run_name"]] = run["info"] | values
        assert len(described) == len(runs), "a run was created twice"
        return described

    def curve(self, run, key):
        query = urlencode({"run_id": run["run_id"], "metric_key": key, "max_results": 25_000})
        points = self.call(f"metrics/get-history?{query}").get("metrics", [])
        return sorted((point.get("step", 0), point["value"]) for point in points)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        if not self.server.is_up:
            return
        with socket.create_connection(("127.0.0.1", self.server.port)) as behind:
            threading.Thread(target=_copy, args=(self.request, behind), daemon=True).start()
            if self.server.loses_answers:
                behind.recv(1)
            else:
                _copy(behind, self.request)


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)


@contextmanager
def serving(folder):
    if not shutil.which("mlflow"):
        pytest.skip("needs the command mlflow, as from `uv tool install mlflow`")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["mlflow", "server", f"--port={port}", "--workers=1"]
    command += ["--backend-store-uri=sqlite:///mlflow.db"]
    with open(folder / "server.log", "wb") as log:
        streams = {"stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=folder, env=os.environ | _QUIET, **streams)

    def answers():
        assert process.poll() is None, (folder / "server.log").read_text()
        with suppress(OSError):
            return server.call("experiments/search", max_results=1)

    with Mlflow(port) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            eventually(answers)
            yield server
        finally:
            server.shutdown()
            for each in [*psutil.Process(process.pid).children(True), process]:
                each.kill()
            process.wait()
