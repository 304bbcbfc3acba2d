"""Object stores on loopback: moto for S3, and gcp-storage-emulator for GCS.

Each stands behind a proxy that counts requests, and that can fail or hold them. The proxy also adds
what the emulators lack. It passes on one request at a time, since moto checks a write's condition
and then writes with no lock. For GCS it checks `ifGenerationMatch`, and answers a range that starts
at the end of an object with 416, as Google documents; the emulator does neither.

PYTEST_DONT_REWRITE
"""

import http.client
import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from tests.support.commands import eventually

BUCKET = "bucket"
LOSE_ANSWER = "lose the answer"


class Proxy(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host, self.behind = f"127.0.0.1:{self.server_port}", port
        self.turn = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.requests = []
        self.sent = 0  # bytes, in the bodies of answers
        self.checks_conditions = True
        # Given each request. It may wait; and returns None, a status to fail with or LOSE_ANSWER.
        self.meddle = lambda request: None

    def fail(self, times, outcome=503, when=lambda request: True):
        outcomes = iter([outcome] * times)
        self.meddle = lambda request: next(outcomes, None) if when(request) else None

    def close(self):
        self.shutdown()
        self.server_close()

    def is_ready(self):
        with suppress(ConnectionError):
            return self.forward("GET", "/")[0] == 200

    def bypassed(self, uri):
        """The same place, on the emulator itself."""
        return uri.replace(self.host, f"127.0.0.1:{self.behind}")

    def answer(self, request):
        return self.forward(request.command, request.path, request.body, dict(request.headers))

    def forward(self, method, path, body=None, headers=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.behind)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, dict(response.getheaders()), response.read()


class S3(Proxy):
    def uri(self, key):
        return f"s3://{BUCKET}/{key}"

    def answer(self, request):
        is_conditional = "If-Match" in request.headers or "If-None-Match" in request.headers
        if is_conditional and not self.checks_conditions:
            return 501, {}, b"<Error><Code>NotImplemented</Code></Error>"
        return super().answer(request)


class Gcs(Proxy):
    def uri(self, key):
        return f"gs://anonymous@{BUCKET}/{key}?endpoint_override={self.host}"

    def answer(self, request):
        wanted = parse_qs(urlsplit(request.path).query).get("ifGenerationMatch")
        if wanted and self.checks_conditions and wanted[0] != self._generation(request):
            return 412, {}, b'{"error": {"code": 412, "message": "conditionNotMet"}}'
        status, headers, body = super().answer(request)
        return (416, {}, b"") if status == 206 and not body else (status, headers, body)

    def _generation(self, request):
        if request.is_write:
            name = re.search(rb'"name": "(.*?)"', request.body)[1]
        else:
            name = unquote(urlsplit(request.path).path.partition("/o/")[2])
        status, _, body = self.forward("GET", f"/storage/v1/b/{BUCKET}/o/{quote(name, safe='')}")
        return json.loads(body)["generation"] if status == 200 else "0"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        del self.headers["Expect"]
        self.server.requests.append(f"{self.command} {self.path}")
        outcome = self.server.meddle(self)
        if isinstance(outcome, int):
            status, headers, body = outcome, {}, b""
        else:
            with self.server.turn:
                status, headers, body = self.server.answer(self)
                self.server.sent += len(body)
        if outcome == LOSE_ANSWER:
            self.close_connection = True
            return
        with suppress(ConnectionError):  # the client has given up
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if name.lower() != "connection":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def is_about(self, name):
        """GCS has the names of uploads and of batched deletes in the body."""
        return name in self.path or name.encode() in self.body[:1000]

    @property
    def is_write(self):
        return self.command in ("PUT", "POST", "DELETE")


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with closing(S3(server.get_host_and_port()[1])) as proxy:
        assert proxy.forward("PUT", f"/{BUCKET}")[0] == 200
        yield proxy
    server.stop()


@pytest.fixture(scope="session")
def gcs_server():
    """In a process of its own, because Arrow holds the GIL while it waits for a GCS download."""
    with socket.create_server(("127.0.0.1", 0)) as free:  # it doesn't tell the port that it chose
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet", "--in-memory",
               "--host=127.0.0.1", f"--port={port}", f"--default-bucket={BUCKET}"]  # fmt: skip
    with subprocess.Popen(command) as emulator, closing(Gcs(port)) as proxy:
        try:
            eventually(proxy.is_ready)
            yield proxy
        finally:
            emulator.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3_server.host}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "testing")
    s3_server.reset()
    return s3_server


@pytest.fixture
def gcs(gcs_server):
    gcs_server.reset()
    return gcs_server


@pytest.fixture(params=["s3", "gcs"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def uri(server):
    """A place of its own on each object store."""
    return server.uri(uuid.uuid4().hex)


@pytest.fixture(params=["disk", "s3", "gcs"])
def location(request, tmp_path):
    """A place of its own on each kind of store."""
    if request.param == "disk":
        return str(tmp_path / "store")
    return request.getfixturevalue(request.param).uri(uuid.uuid4().hex)
