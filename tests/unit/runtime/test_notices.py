"""Notices, from a mock on loopback. No test sets an endpoint's variable in this process."""

import queue
import sys
from pathlib import Path

import pytest

from orchestrator.errors import JobError, OrchError
from orchestrator.runtime import notices, processes, spot
from orchestrator.runtime.notices import DRAINING, NoticeWatch
from tests.support.commands import Shell
from tests.support.notices import Metadata, variables

BOTH = pytest.mark.parametrize("name", ["aws", "gcp"])


class Node:
    def __init__(self):
        self.drained = []

    def is_draining(self):
        return bool(self.drained)

    def drain(self, reason, seconds):
        self.drained.append(reason)


@pytest.fixture
def metadata(tmp_path):
    with Metadata(tmp_path / "notice") as server:
        yield server


def watch_of(name, metadata, node):
    return NoticeWatch(node, spot.cloud_of(variables(name, metadata.server_port)))


@BOTH
def test_a_notice_drains_the_node_once_and_every_actor_gives_the_clouds_reason(name, metadata):
    node = Node()
    first, second = (watch_of(name, metadata, node) for _ in range(2))
    assert first.look() == "" and not node.drained
    metadata.notice.touch()
    reason = first.look()
    assert reason.startswith(f"{name.upper()} is taking its")
    assert second.look() == reason and node.drained == [reason]


def test_with_the_switch_off_no_cloud_is_asked_but_a_drain_is_seen(metadata):
    metadata.notice.touch()
    watch = watch_of("", metadata, node := Node())
    assert watch.look() == ""
    node.drain("by hand", 0)
    assert watch.look() == DRAINING and not metadata.requests


@pytest.mark.slow
def test_a_local_run_asks_no_cloud_whatever_the_switch_and_replaces_a_terminated_actor(metadata):
    metadata.notice.touch()
    switched_on = variables("aws", metadata.server_port)
    root = Path(__file__).parents[3]
    with processes.scratch() as scratch, Shell(root, TMPDIR=scratch, **switched_on) as shell:
        shell.run(sys.executable, "-m", "tests.support.placing", "a_local_run")
    assert not metadata.requests


@BOTH
def test_no_proxy_is_used(name, metadata, tmp_path, monkeypatch):
    with Metadata(tmp_path / "notice") as proxy:
        for variable in "http_proxy", "HTTP_PROXY", "all_proxy":
            monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.server_port}")
        for variable in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(variable, raising=False)
        watch_of(name, metadata, Node()).look()
    assert metadata.requests and not proxy.requests


def test_awss_token_is_kept_until_it_expires(metadata):
    watch = watch_of("aws", metadata, Node())
    assert not watch.look() and not watch.look()
    metadata.tokens.clear()
    metadata.notice.touch()
    assert watch.look()
    assert [method for method, _ in metadata.requests] == ["PUT", "GET", "GET", "GET", "PUT", "GET"]


@BOTH
def test_a_failing_service_is_no_notice_and_is_reported_once(name, metadata, capsys):
    watch = watch_of(name, metadata, Node())
    metadata.failure = 503
    metadata.notice.touch()
    assert not watch.look() and not watch.look()
    assert capsys.readouterr().err.count("a spot notice would be missed") == 1
    metadata.failure = None
    assert watch.look()


def test_a_service_that_is_gone_does_not_hide_a_drain(tmp_path, capsys):
    with Metadata(tmp_path / "notice") as metadata:
        watch = watch_of("gcp", metadata, node := Node())
    node.drain("by hand", 0)
    assert watch.look() == DRAINING and "did not answer" in capsys.readouterr().err


def test_the_actor_leaves_even_if_ray_does_not_drain_its_node(metadata, capsys):
    class Stubborn(Node):
        def drain(self, reason, seconds):
            raise OrchError("Ray said no")

    metadata.notice.touch()
    assert watch_of("aws", metadata, Stubborn()).look()
    assert "Ray said no" in capsys.readouterr().err


def test_the_thread_keeps_looking_until_the_first_notice(monkeypatch):
    class Late(Node):
        answers = iter([False, False, True])

        def is_draining(self):
            return next(self.answers)

    monkeypatch.setattr(notices, "_PERIOD", 0)
    heard = queue.Queue()
    NoticeWatch(Late(), None).start(heard.put)
    assert heard.get(timeout=30) == DRAINING


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"ORCH_SPOT_NOTICES": "azure"}, "Set it to aws or gcp"),
        ({"AWS_EC2_METADATA_SERVICE_ENDPOINT": "127.0.0.1:1"}, "is no address"),
        ({"ORCH_SPOT_NOTICES": "gcp", "GCE_METADATA_HOST": "127.0.0.1:x"}, "is no address"),
    ],
)
def test_a_wrong_variable_is_named(wrong, message):
    with pytest.raises(JobError, match=message):
        spot.cloud_of(variables("aws", 1) | wrong)
