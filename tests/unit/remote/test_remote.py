"""The client of a remote cluster, against stand-ins. `test_clusters.py` has the real thing."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator as orch
from orchestrator.remote import head_store, wire
from orchestrator.remote.head_store import HeadStore
from orchestrator.runs.events import Tail

JOB = {"rl": {"algorithm": "ppo", "env": "CartPole-v1", "steps": 1}}


@pytest.fixture
def answering(tmp_path, monkeypatch):
    """Starts a server that always gives one answer. Returns its URL."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.answer[0])
            self.end_headers()
            self.wfile.write(server.answer[1].encode())

    def start(*answer):
        server.answer = answer
        return f"http://127.0.0.1:{server.server_port}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield start
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, "Unauthorized"), "needs a token. Put its own in RAY_AUTH_TOKEN"),
        ((200, "<html>"), "is not Ray's API"),
        ((404, ""), "is not Ray's API"),
        ((200, json.dumps({"ray_version": "2.9.0"})), r"has Ray \S+, but the cluster has 2.9.0"),
    ],
)
def test_a_cluster_that_cannot_be_used_is_one_line_and_leaves_no_run(
    answering, answer, message, tmp_path
):
    with pytest.raises(orch.JobError, match=message) as raised:
        orch.submit(orch.Job(**JOB), address=answering(*answer))
    assert "\n" not in str(raised.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"address": "http://127.0.0.1:1"}, "no Ray cluster answers at .*: Connection refused"),
        ({"address": "127.0.0.1:8265"}, "write http://127.0.0.1:8265"),
        ({"address": "http://me:token@127.0.0.1:1"}, "A token goes in RAY_AUTH_TOKEN"),
        ({"cluster": "clutser.yaml"}, "Did you mean 'cluster.yaml'"),
        ({"cluster": "cluster.yaml"}, "is not a file for `ray up`"),
        ({"cluster": "cluster.yaml", "address": "auto"}, "not both"),
    ],
)
def test_a_wrong_address_is_named(where, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cluster.yaml").write_text("kind: RayCluster\n")
    with pytest.raises(orch.JobError, match=message):
        orch.submit(orch.Job(**JOB), **where)


def test_versions_must_agree_as_far_as_the_client_gives_them():
    wire.check_versions({"Python": "3.11"}, {"Python": "3.11.7"})
    with pytest.raises(orch.JobError, match=r"has Python 3\.1, but the cluster has 3\.11\.7"):
        wire.check_versions({"Python": "3.1"}, {"Python": "3.11.7"})


class GrowingFile:
    """A fake cluster with one file, which it serves as Ray does: whole, or its last lines."""

    name = "cluster"
    data = b""
    served = 0  # bytes

    def open(self):
        pass

    def read(self, path, last_lines=-1):
        part = self.data if last_lines < 0 else b"".join(self.data.splitlines(True)[-last_lines:])
        self.served += len(part)
        return part


@given(st.lists(st.tuples(st.integers(0, 400), st.booleans()), max_size=8))
def test_a_reader_of_the_heads_files_sees_each_line_once(additions):
    file = GrowingFile()
    tail = Tail(HeadStore(file, "runs/a"))
    seen = []
    for count, is_unique in additions:
        lines = (f"{len(file.data)} {n}" if is_unique else "the same" for n in range(count))
        file.data += "".join(f"{line:40}\n" for line in lines).encode()
        seen += tail.lines()
    assert seen == file.data.decode().splitlines()


def test_following_a_long_file_fetches_only_its_end():
    file = GrowingFile()
    store = HeadStore(file, "runs/a")
    file.data = b"".join(b"%100d\n" % number for number in range(10_000))
    known = len(store.read_appended("log"))
    file.data += b"new\n"
    file.served = 0
    assert store.read_appended("log", known) == b"new\n"
    assert file.served < 2 * head_store._OVERLAP
