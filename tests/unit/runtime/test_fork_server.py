"""A worker that is forked must behave as one that Ray started itself."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from orchestrator.runtime import fork_server
from tests.support.commands import eventually

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, pathlib, sys, threading
is_forked = "tensorflow" in sys.modules
found = {"pid": os.getpid(), "is_forked": is_forked}
found |= {"word": os.environ["WORD"], "rest": sys.argv[2:]}
if is_forked:
    import tensorflow as tf
    found["sum"] = float(tf.reduce_sum(tf.ones([500, 500]) @ tf.ones([500, 1])))
pathlib.Path(sys.argv[1] + ".part").write_text(json.dumps(found))
os.rename(sys.argv[1] + ".part", sys.argv[1])
threading.Event().wait()
"""


@pytest.fixture
def forking(tmp_path):
    """The server, and a function that starts a client and returns it with its script's findings."""
    before = {*psutil.Process().children()}
    prefix = fork_server.start(tmp_path)
    (server,) = {*psutil.Process().children()} - before
    (tmp_path / "script.py").write_text(SCRIPT)
    clients = []

    def start(word):
        output = tmp_path / word
        command = [sys.executable, *prefix, tmp_path / "script.py", output, "--port=1"]
        clients.append(subprocess.Popen(command, env=os.environ | {"WORD": word}))
        eventually(output.exists)
        return clients[-1], json.loads(output.read_text())

    yield server, start
    for client in clients:
        client.kill()
        client.wait()
    if server.is_running():
        server.kill()


def test_each_worker_has_its_own_settings_and_ends_with_its_client(forking):
    _, start = forking
    (first, one), (second, other) = start("one"), start("other")
    assert (one["is_forked"], one["sum"], one["rest"]) == (True, 250_000, ["--port=1"])
    assert (one["word"], other["word"]) == ("one", "other")

    first.kill()  # as Ray ends a worker
    eventually(lambda: not psutil.pid_exists(one["pid"]))
    assert second.poll() is None
    psutil.Process(other["pid"]).kill()  # as the system does, when it is out of memory
    second.wait(30)


def test_with_the_server_gone_a_worker_starts_by_itself(forking):
    server, start = forking
    server.kill()
    eventually(lambda: not server.is_running())
    client, found = start("alone")
    assert (found["is_forked"], found["pid"]) == (False, client.pid)
