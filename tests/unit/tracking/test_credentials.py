"""The headers that MLflow's client would send, and messages that hold no secret."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orchestrator.errors import JobError
from orchestrator.spec.job import Spec
from orchestrator.tracking.credentials import PASSWORD, TOKEN, USERNAME, Credentials
from orchestrator.tracking.mlflow_server import MlflowServer, TrackerError

JOB = {"model": "m.py:build", "data": {"train": "rows.csv"}, "train": {"steps": 9}}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".mlflow").mkdir()
    return tmp_path / ".mlflow" / "credentials"


class Rejecting(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401, f"bad {self.headers['Authorization']}")


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Rejecting) as rejecting:
        threading.Thread(target=rejecting.serve_forever, args=(0.01,), daemon=True).start()
        yield MlflowServer(f"http://127.0.0.1:{rejecting.server_port}")
        rejecting.shutdown()


def test_a_variable_comes_before_the_file_and_a_password_before_a_token(stored, monkeypatch):
    credentials = Credentials()
    monkeypatch.setenv("HOME", "elsewhere")
    assert credentials.headers() == {}
    monkeypatch.setenv(TOKEN, "abc\n")
    assert credentials.headers() == {"Authorization": "Bearer abc"}
    stored.write_text("[mlflow]\nmlflow_tracking_username = a\nmlflow_tracking_password = b\n")
    assert credentials.headers() == {"Authorization": "Basic YTpi"}
    monkeypatch.setenv(PASSWORD, "c")
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team")
    assert credentials.headers() == {"Authorization": "Basic YTpj", "X-MLFLOW-WORKSPACE": "team"}


@pytest.mark.parametrize(
    ("token", "file", "message"),
    [("", "", f"asks for credentials .* Set {USERNAME}"),
     ("hunter2", "", f"rejected the credentials .* Check {USERNAME}"),
     ("hunter2\nx", "", f"{TOKEN} has a character"),
     ("", "[mlflow]\nmlflow_tracking_password = %hunter2", "write % as %%")],
)  # fmt: skip
def test_a_problem_is_named_without_the_secret(server, stored, monkeypatch, token, file, message):
    monkeypatch.setenv(TOKEN, token)
    stored.write_text(file)
    with pytest.raises(TrackerError, match=message) as caught:
        server.experiment("any")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    ["./mlruns", "sqlite:///a.db", "http://me:hunter2@host:5000", "http://me:a/hunter2@host",
     "me:hunter2@host", "https://host?token=hunter2"],
)  # fmt: skip
def test_only_a_servers_url_is_taken_and_a_password_in_it_is_not_shown(url):
    with pytest.raises(JobError, match="the URL of an `mlflow server`") as caught:
        Spec.parse(JOB | {"tracking": {"mlflow": url}})
    assert "hunter2" not in str(caught.value)


def test_a_password_is_not_shown_when_the_url_is_given_as_the_whole_section():
    with pytest.raises(JobError, match=r"not 'http://\*\*\*@host'"):
        Spec.parse(JOB | {"tracking": "http://me:hunter2@host"})
