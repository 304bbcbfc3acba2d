"""The key-value store at which a Horovod group meets. Horovod's own binds every interface."""

from __future__ import annotations

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

_LONGEST_VALUE = 1 << 20


class Rendezvous(ThreadingHTTPServer):
    """It serves one generation of one group, on one address."""

    request_queue_size = 1024  # with the default of 5, a dropped SYN stalls a worker for 1 s
    block_on_close = False  # a worker may be frozen in mid-request

    def __init__(self, host: str) -> None:
        super().__init__((host, 0), _Handler)
        self.address: tuple[str, int] = self.socket.getsockname()[:2]
        self.values: dict[str, bytes] = {}
        self.changed = threading.Condition()
        self._closed = threading.Event()
        threading.Thread(target=self._serve, name="rendezvous", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's would ask DNS for this host's name

    def _serve(self) -> None:
        self.timeout = 0.2
        with self:  # if it stayed open, a late client would connect and wait for ever
            while not self._closed.is_set():
                self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: Rendezvous
    timeout = 10

    def do_GET(self) -> None:
        """Horovod sleeps for 10 ms after each miss, so wait a moment for the key instead."""
        with self.server.changed:
            self.server.changed.wait_for(lambda: self.path in self.server.values, timeout=0.05)
        value = self.server.values.get(self.path)
        self._answer(404 if value is None else 200, value or b"")

    def do_PUT(self) -> None:
        value = self.rfile.read(min(int(self.headers["Content-Length"]), _LONGEST_VALUE))
        with self.server.changed:
            self.server.values[self.path] = value
            self.server.changed.notify_all()
        self._answer(200)

    def do_DELETE(self) -> None:
        self._answer(200)  # the whole store goes with its generation

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _answer(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
