"""Connecting the workers of a new group to each other, with one request each to the rendezvous."""

from __future__ import annotations

import errno
import os
import select
import socket
from collections.abc import Callable
from contextlib import ExitStack

from orchestrator.errors import GroupBroken
from orchestrator.protocols import RankAssignment

_ABORT_CHECK_MILLISECONDS = 20
_LONGEST_GREETING = 256  # bytes of the line by which a worker says who it is


class Mesh(ExitStack):
    """One worker's connections to all the others. Leaving the `with` block closes them.

    The rendezvous tells each worker only of the one that arrived just before it. That one passes on
    the list of all earlier workers. Each worker connects to the earlier ones, and accepts the later
    ones. So while a worker is late, the others connect to each other and then wait in silence.

    Every message is a line of text. A worker's entry in the list is "rank:host:port".
    """

    def __init__(self, assignment: RankAssignment, raise_if_aborted: Callable[[], None]) -> None:
        super().__init__()
        self._assignment = assignment
        self._raise_if_aborted = raise_if_aborted  # it is called during every wait
        # A port may be used again, so a worker of an old group or another run could reach ours.
        self._group = f"{assignment.generation}@{assignment.rendezvous[1]}"
        self._peers: dict[int, socket.socket] = {}  # by rank
        # The accepted connections that have not yet said who they are, with what each has sent.
        self._greetings: dict[socket.socket, bytes] = {}

    def connect(self) -> dict[int, socket.socket]:
        """A connection to each peer, by rank. Every worker of the group must call this."""
        address = (self._assignment.node, 0)
        try:
            with socket.create_server(address, backlog=self._assignment.size) as listener:
                self._meet(listener)
        except OSError as error:
            raise GroupBroken(f"the workers could not connect to each other: {error}") from error
        return self._peers

    def announce(self, entry: str) -> str:
        """Give the rendezvous our entry. Returns the previous worker's, or "" to the first."""
        with self._open(self._assignment.rendezvous) as server:
            self._send_line(server, f"{self._group} {entry}")
            return self._receive_line(server)

    def _meet(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()
        entry = f"{self._assignment.rank}:{host}:{port}"
        peer_count = self._assignment.size - 1
        earlier = []
        if previous := self.announce(entry):
            earlier = self._receive_line(self._connect_to(previous)).split()
        if len(earlier) < peer_count:
            # Only the next worker knows our port so far. All later ones wait for this list.
            self._send_line(self._accept(listener), " ".join([*earlier, entry]))
        for other in earlier:
            if other != previous:
                self._connect_to(other)
        while len(self._peers) < peer_count:
            self._accept(listener)

    def _connect_to(self, entry: str) -> socket.socket:
        rank, host, port = entry.split(":")
        peer = self._open((host, int(port)))
        self._send_line(peer, f"{self._group} {self._assignment.rank}")
        self._peers[int(rank)] = peer
        return peer

    def _accept(self, listener: socket.socket) -> socket.socket:
        peer, greeting = self._next_greeting(listener)
        group, _, rank = greeting.partition(" ")
        if group != self._group:
            host, _ = peer.getpeername()
            raise ConnectionError(f"a connection from {host} is not from a worker of this group")
        self._peers[int(rank)] = peer
        return peer

    def _next_greeting(self, listener: socket.socket) -> tuple[socket.socket, str]:
        """The next connection to send a whole line, and that line.

        A stray connection, such as a health check's, may stay silent or hang up. So this waits for
        all of them together, and forgets those that hang up. The driver notices a worker's death.
        """
        while True:
            ready = self._wait(select.POLLIN, *self._greetings, listener)
            if ready is listener:
                connection = self.enter_context(listener.accept()[0])
                connection.setblocking(False)
                self._greetings[connection] = b""
                continue
            greeting = self._greetings.pop(ready)
            try:
                greeting += _receive_within_line(ready)
            except ConnectionError:
                continue
            if greeting.endswith(b"\n"):
                return ready, _decoded(greeting)
            if len(greeting) < _LONGEST_GREETING:
                self._greetings[ready] = greeting

    def _open(self, address: tuple[str, int]) -> socket.socket:
        connection = self.enter_context(socket.socket())
        connection.setblocking(False)
        code = connection.connect_ex(address)
        if code == errno.EINPROGRESS:
            self._wait(select.POLLOUT, connection)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, f"{os.strerror(code)} at {address[0]}:{address[1]}")
        return connection

    def _send_line(self, connection: socket.socket, line: str) -> None:
        unsent = f"{line}\n".encode()
        while unsent:
            self._wait(select.POLLOUT, connection)
            unsent = unsent[connection.send(unsent) :]

    def _receive_line(self, connection: socket.socket) -> str:
        line = b""
        while not line.endswith(b"\n"):
            self._wait(select.POLLIN, connection)
            line += _receive_within_line(connection)
        return _decoded(line)

    def _wait(self, event: int, *connections: socket.socket) -> socket.socket:
        """Return one of the connections, once it is ready.

        This has no bound of its own. The driver aborts a group that takes too long to form.
        """
        by_descriptor = {connection.fileno(): connection for connection in connections}
        poller = select.poll()
        for descriptor in by_descriptor:
            poller.register(descriptor, event)
        while True:
            self._raise_if_aborted()
            if ready := poller.poll(_ABORT_CHECK_MILLISECONDS):
                descriptor, _ = ready[0]
                return by_descriptor[descriptor]


def _receive_within_line(connection: socket.socket) -> bytes:
    """Read nothing past the line's end, since what follows it is for Horovod."""
    arrived = connection.recv(1 << 16, socket.MSG_PEEK)
    if not arrived:
        raise ConnectionError("a peer or the rendezvous closed its connection")
    text, newline, _ = arrived.partition(b"\n")
    return connection.recv(len(text) + len(newline))


def _decoded(line: bytes) -> str:
    return line.removesuffix(b"\n").decode(errors="replace")
