"""Fetching a file in pieces: from a stand-in for a head whose link drops, and from buckets."""

import hashlib
import io
import json
import queue
import random
import tarfile
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

import orchestrator as orch
from orchestrator.errors import OrchError, Unreachable
from orchestrator.remote import cluster, download, link, pieces, wire
from orchestrator.remote.copying import Copier
from orchestrator.remote.head_store import HeadStore
from orchestrator.runs.checkpoints import MANIFEST, SEGMENTS
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.store import DiskStore, open_store

pytest_plugins = ["tests.support.stores"]

PIECE = 1 << 16
DATA = random.Random(0).randbytes(5 * PIECE + 7)


class Head(ThreadingHTTPServer):
    """Ray's log, package and job routes, and the gateway's real `pieces.serve`."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.store = home, DiskStore(str(home))
        self.questions = queue.Queue()
        self.request_sent = None
        self.sent = 0  # bytes of large answers
        self.cuts = iter(())  # for each large answer, after how many bytes the link drops
        self.is_old = False
        self.jobs = 0

    def run_job(self, id_):
        answers = iter(range(10**6))

        def answer(outcome):
            self.store.write(wire.answer(id_, next(answers)), wire.sealed(outcome, []), False)

        given = self.request_sent["arguments"]
        path, outbox = self.home / given["path"], self.home / wire.CALLS / id_
        offsets = iter(self.questions.get, None)
        pieces.serve(path, given["held"], given["digest"], outbox, answer, offsets)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url, head = urlsplit(self.path), self.server
        query = dict(parse_qsl(url.query))
        if url.path == "/api/v0/logs/file":
            path = head.home / query["filename"].removeprefix(f"{wire.LINK}/")
            return self.send_file(path) if path.exists() else self.send(b"A file is not found", 500)
        answer = {
            "ray_version": "2",
            "data": {"result": {"result": [{"node_id": "a", "state": "ALIVE"}]}},
            "status": "FAILED" if head.is_old else "RUNNING",
            "logs": f"KeyError: '{wire.SEND_PIECES}'",
        }
        if url.path == "/api/v0/logs":
            answer = {"data": {"result": {"internal": [query["glob"]]}}}
        return self.send(json.dumps(answer).encode())

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "-question-" in self.path:
            self.server.questions.put(json.loads(body))
        else:
            with tarfile.open(fileobj=io.BytesIO(body)) as tar:
                self.server.request_sent = json.load(tar.extractfile(wire.REQUEST))
        self.send(b"{}")

    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.jobs += 1
        if not self.server.is_old:
            arguments = [job["submission_id"]]
            threading.Thread(target=self.server.run_job, args=arguments, daemon=True).start()
        self.send(b"{}")

    def send(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_file(self, path):
        is_large = path.stat().st_size >= PIECE
        cut = next(self.server.cuts, None) if is_large else None
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with path.open("rb") as file:
            while file.tell() != cut and (block := file.read(PIECE // 4)):
                self.server.sent += len(block) * is_large
                self.wfile.write(b"%x\r\n%b\r\n" % (len(block), block))
        self.close_connection = True
        if cut is None:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", PIECE)
    monkeypatch.setattr(link, "_BLOCK", PIECE // 4)
    monkeypatch.setattr(link, "_RETRY_AFTER", 0)
    monkeypatch.setattr(download, "_PAUSE", 0)
    monkeypatch.setattr(cluster, "_POLL_INTERVAL", 0.002)


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with Head(tmp_path / "head") as head:
        threading.Thread(target=head.serve_forever, args=(0.01,)).start()
        head.store.write(wire.MARK, b"x")
        head.store.write("run/model", DATA)
        store = HeadStore(cluster.Cluster(f"http://127.0.0.1:{head.server_port}"), "run")
        head.copier, head.copy = Copier(store, str(tmp_path / "copy")), tmp_path / "copy/model"
        yield head
        head.shutdown()


def test_over_a_sound_link_a_file_needs_no_job_and_is_never_whole_in_memory(head):
    head.store.write("run/model", data := DATA * 40)
    tracemalloc.start()
    try:
        assert head.copier.copy("model")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert head.copy.read_bytes() == data and peak < len(data) / 4 and not head.jobs


def test_an_empty_file_is_copied_and_a_missing_or_damaged_one_is_not(head):
    assert not head.copier.copy("model", checksum="0" * 64) and not head.copy.exists()
    assert head.copier.copy("model", checksum=hashlib.sha256(DATA).hexdigest())
    head.store.write("run/empty", b"")
    assert head.copier.copy("empty") and not head.copier.copy("absent")
    head.copier.finish()
    assert sorted(path.name for path in head.copy.parent.iterdir()) == ["empty", "model"]


def test_each_drop_costs_at_most_a_piece(head):
    head.cuts = iter([3 * PIECE, PIECE // 2, PIECE // 2, None, PIECE // 2])
    assert head.copier.copy("model")
    assert head.copy.read_bytes() == DATA and head.jobs == 1
    assert head.sent == 5 * PIECE + 3 * (PIECE // 2)


@pytest.mark.parametrize(
    ("now", "sent"), [(DATA, 2 * PIECE), (DATA[::-1], 5 * PIECE)], ids=["same", "changed"]
)
def test_a_later_fetch_goes_on_unless_the_file_has_changed(head, monkeypatch, now, sent):
    monkeypatch.setattr(download, "_PATIENCE", 0)
    head.cuts = iter([3 * PIECE, 0, 0])
    with pytest.raises(Unreachable, match="goes on from where it stopped"):
        head.copier.copy("model")
    assert not head.copy.exists()
    head.store.write("run/model", now)
    head.sent = 0
    assert head.copier.copy("model")
    assert head.copy.read_bytes() == now and head.sent == sent


def test_a_file_that_is_here_already_is_not_sent_again(head):
    head.copier.copy("model")
    head.sent = 0
    assert head.copier.copy("model") and head.copy.read_bytes() == DATA and not head.sent


def test_from_a_head_with_an_older_orch_the_file_starts_again(head):
    head.is_old, head.cuts = True, iter([3 * PIECE])
    with pytest.warns(UserWarning, match="too old to resume"):
        assert head.copier.copy("model")
    assert head.copy.read_bytes() == DATA


def test_any_store_gives_its_files_and_what_was_appended_to_them(location, tmp_path):
    store, copy = open_store(location), tmp_path / "copy"
    files = {"model": DATA, "even": DATA[: 2 * PIECE], "small": b"a"}
    for name, data in files.items():
        store.write(name, data)
    for line in b"one\n", b"two\n":
        store.append("logs/a", line)
    copier = Copier(store, str(copy))
    assert all(map(copier.copy, files)) and copier.copy("logs/a", is_appended=True)
    assert not copier.copy("absent") and not copier.copy("absent", is_appended=True)
    for name, data in (files | {"logs/a": b"one\ntwo\n"}).items():
        assert (copy / name).read_bytes() == data


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_later_fetch_from_a_bucket_goes_on_too(s3, tmp_path, is_replaced):
    store = open_store(s3.uri(tmp_path.name))
    store.write("model", DATA)
    s3.fail(1, 403, lambda request: f"={3 * PIECE}-" in request.headers.get("Range", ""))
    with pytest.raises(OrchError, match="Check the credentials"):
        Copier(store, str(tmp_path)).copy("model")
    store.write("model", now := DATA[::-1] if is_replaced else DATA)
    s3.reset()
    assert Copier(store, str(tmp_path)).copy("model")
    assert (tmp_path / "model").read_bytes() == now
    assert s3.sent == len(DATA) - (0 if is_replaced else 3 * PIECE)


def test_a_whole_run_is_fetched_but_for_a_checkpoint_whose_segment_is_damaged(s3, tmp_path):
    stored = DiskStore(str(Path(__file__).parents[2] / "released/371f707/stored/off_policy"))
    bucket = open_store(s3.uri(tmp_path.name))
    for name in stored.files(""):
        bucket.write(name, stored.read(name))
    whole = RunFolder(orch.get_run(bucket.location).fetch(tmp_path / "whole"))
    segments = whole.store.files(SEGMENTS)
    assert segments and whole.checkpoints.resumable(lambda *_: None)
    changed = [n for n in whole.store.files("") if whole.store.read(n) != stored.read(n)]
    assert {Path(name).name for name in changed} == {MANIFEST}  # it is written in today's format

    for name in segments:
        bucket.write(name, b"damaged")
    with pytest.warns(UserWarning, match="It is not fetched"):
        damaged = RunFolder(orch.get_run(bucket.location).fetch(tmp_path / "damaged"))
    assert not damaged.checkpoints.steps()
