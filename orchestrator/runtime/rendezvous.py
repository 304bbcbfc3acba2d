"""The server at which a group of workers meets.

Each worker makes one request, a line with the name of its group and its own address. The answer is
a line with the address of the worker that came just before it, which is empty for the first. The
workers learn the other addresses from each other (`workers/comm/mesh.py`). So no request waits for
another, and neither a request nor its answer grows with the group.
"""

from __future__ import annotations

import selectors
import socket
import threading
from contextlib import suppress

_LONGEST_REQUEST = 256  # bytes. An answer is shorter, so it always fits in a socket's buffer.
_CLOSE_CHECK_SECONDS = 0.2


class Rendezvous:
    """It serves on one address, from one thread, which never waits for any one client."""

    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), backlog=4096)  # a dropped SYN costs 1 s
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self._selector = selectors.DefaultSelector()
        self._requests: dict[socket.socket, bytes] = {}  # as much of each as has arrived
        self._latest: dict[bytes, bytes] = {}  # by group: the address of its latest worker
        self._closed = threading.Event()
        threading.Thread(target=self._serve, name="rendezvous", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _serve(self) -> None:
        # If the listener stayed open, a late client would connect and wait for ever.
        with self._listener, self._selector:
            self._selector.register(self._listener, selectors.EVENT_READ)
            while not self._closed.is_set():
                for key, _ in self._selector.select(_CLOSE_CHECK_SECONDS):
                    if key.fileobj is self._listener:
                        self._accept()
                    else:
                        self._read(key.data)
            for client in list(self._requests):
                self._hang_up(client)

    def _accept(self) -> None:
        with suppress(OSError):  # the client has gone, or there is no free descriptor yet
            client, _ = self._listener.accept()
            client.setblocking(False)
            self._requests[client] = b""
            self._selector.register(client, selectors.EVENT_READ, data=client)

    def _read(self, client: socket.socket) -> None:
        try:
            more = client.recv(_LONGEST_REQUEST)
        except BlockingIOError:
            return
        except OSError:
            more = b""
        self._requests[client] += more
        request, is_whole, _ = self._requests[client].partition(b"\n")
        if not more or len(request) >= _LONGEST_REQUEST:
            self._hang_up(client)
        elif is_whole:
            with suppress(OSError):  # the worker has died, and the driver will notice that
                client.send(self._answer(request))
            self._hang_up(client)

    def _answer(self, request: bytes) -> bytes:
        group, _, address = request.partition(b" ")
        previous = self._latest.get(group, b"")
        self._latest[group] = address
        return previous + b"\n"

    def _hang_up(self, client: socket.socket) -> None:
        del self._requests[client]
        self._selector.unregister(client)
        client.close()
