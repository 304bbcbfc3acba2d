"""A connection between two of orch's processes, which carries pickled messages.

Each side proves that it has the same key before anything is unpickled. Large arrays go straight
from their memory to the socket, and straight from the socket into their own memory.
"""

from __future__ import annotations

import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Self
from weakref import WeakSet

import numpy as np

_LARGE = 1 << 15  # bytes. A smaller array costs less inside the pickle.
_NUMBER = struct.Struct("<Q")
_CONNECT_TIMEOUT = 10  # seconds
_Challenge = Callable[[Connection, bytes], None]
_served: WeakSet[socket.socket] = WeakSet()


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    key: bytes = field(repr=False)


class Channel:
    """One thread may send while another receives. A lost peer raises `OSError`."""

    def __init__(self, connected: socket.socket, key: bytes, *challenges: _Challenge) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        with Connection(connected.dup().detach()) as connection:
            try:
                for challenge in challenges:
                    challenge(connection, key)
            except (AuthenticationError, AssertionError, EOFError, OSError) as error:
                connected.close()
                raise ConnectionError(f"the peer did not prove its key: {error}") from None

    @classmethod
    def connect(cls, endpoint: Endpoint) -> Self:
        connected = socket.create_connection((endpoint.host, endpoint.port), _CONNECT_TIMEOUT)
        return cls(connected, endpoint.key, answer_challenge, deliver_challenge)

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LARGE:
                return True
            large.append(buffer.raw())
            return False

        body = pickle.dumps(message, protocol=5, buffer_callback=is_small)
        sizes = [len(body), *(each.nbytes for each in large)]
        self._socket.sendall(b"".join([*map(_NUMBER.pack, [len(sizes), *sizes]), body]))
        for each in large:
            self._socket.sendall(each)

    def receive(self) -> Any:
        (count,) = _NUMBER.unpack(self._read(_NUMBER.size))
        sizes = _NUMBER.iter_unpack(self._read(count * _NUMBER.size))
        body, *large = (self._read(size) for (size,) in sizes)
        return pickle.loads(body, buffers=large)

    def stop_sending(self) -> None:
        """The peer receives all that was sent, and then finds the connection closed."""
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """This also wakes a thread that is sending or receiving."""
        _shut(self._socket)

    def _read(self, size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            received = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if not received:
                raise ConnectionError("the connection was closed")
            rest = rest[received:]
        return whole


class Server:
    """Calls `serve` with each peer that has the key, on a thread of its own."""

    def __init__(self, host: str, key: bytes, serve: Callable[[Channel], None]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        _served.add(self._listener)
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], key)
        self._serve = serve
        self._peers: set[socket.socket] = set()
        threading.Thread(target=self._accept, name="orch-accept", daemon=True).start()

    def close(self) -> None:
        for each in self._listener, *self._peers.copy():
            _shut(each)

    def _accept(self) -> None:
        with suppress(OSError):  # the server was closed
            while True:
                peer, _ = self._listener.accept()
                self._peers.add(peer)
                _served.add(peer)
                threading.Thread(target=self._run, args=[peer], name="orch", daemon=True).start()

    def _run(self, peer: socket.socket) -> None:
        try:
            with suppress(OSError):  # a peer that is lost is replaced by the driver
                self._serve(Channel(peer, self.endpoint.key, deliver_challenge, answer_challenge))
        finally:
            self._peers.discard(peer)
            _shut(peer)


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _close_served() -> None:
    """If a forked child kept these open, no peer would notice that its parent has died."""
    for each in _served:
        each.close()


os.register_at_fork(after_in_child=_close_served)
