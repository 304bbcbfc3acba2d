"""Workers on one host exchange arrays through shared memory. Only other hosts need the network."""

from __future__ import annotations

import mmap
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, pairwise

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend.memory import ALIGNMENT

Messages = Sequence[tuple[int, Array]]  # each with the rank of the peer at its other end
# Sends the first list over the network, and fills the arrays of the second. It raises if the group
# is broken, even when both lists are empty.
Wire = Callable[[Messages, Messages], None]

_BUFFER_BYTES = 1 << 35  # of address space: only the pages that are used take memory
_MAX_MESSAGES = 32  # to one peer in one exchange
# An outbox starts with this many random words, by which a reader knows that it has the right one.
_TOKEN_WORDS = 2
_MAX_SLEEP = 0.002  # seconds


class Outbox:
    """Shared memory that one worker writes, and that the other workers on its host read.

    It has two buffers, which alternate: an exchange's number is its `turn`, and `filled` is the
    last turn that was written. Each buffer starts with a table of the offsets of each rank's
    messages.
    """

    def __init__(self, memory: Array, ranks: int) -> None:
        words = memory[:ALIGNMENT].view(np.int64)
        self.token = words[:_TOKEN_WORDS]
        self.filled = words[_TOKEN_WORDS:]
        self._buffers = [
            memory[start : start + _BUFFER_BYTES]
            for start in (ALIGNMENT, ALIGNMENT + _BUFFER_BYTES)
        ]
        self._table_bytes = 8 * _MAX_MESSAGES * ranks
        self._offset_tables = [
            t[: self._table_bytes].view(np.int64).reshape(ranks, _MAX_MESSAGES)
            for t in self._buffers
        ]

    def fill(self, turn: int, messages: Messages) -> None:
        """Write one turn's messages. An array that goes to several peers is copied only once."""
        end = self._table_bytes
        offsets: dict[int, int] = {}  # by the array's id
        counts: Counter[int] = Counter()  # of messages, by peer
        for peer, array in messages:
            if id(array) not in offsets:
                offsets[id(array)] = end
                self._view(turn, end, array)[...] = array
                end += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
            self._offset_tables[turn % 2][peer, counts[peer]] = offsets[id(array)]
            counts[peer] += 1
        self.filled[0] = turn

    def message(self, turn: int, rank: int, number: int, like: Array) -> Array:
        return self._view(turn, int(self._offset_tables[turn % 2][rank, number]), like)

    def _view(self, turn: int, start: int, like: Array) -> Array:
        raw = self._buffers[turn % 2][start : start + like.nbytes]
        return raw.view(like.dtype).reshape(like.shape)


class SharedMemoryTransport:
    """Sends arrays through shared memory to peers on this host, and through `wire` to the others.

    Two buffers are enough, with no lock. In every exchange, each worker waits for all the others
    on its host. So by the time it refills a buffer, they have begun the exchange in between, and
    have finished reading that buffer.
    """

    def __init__(self, rank: int, size: int, wire: Wire) -> None:
        """Every worker of the group must construct its transport at the same time."""
        self._rank = rank
        self._wire = wire
        self._turn = 0
        peers = [peer for peer in range(size) if peer != rank]

        def exchange(sent: Sequence[Array]) -> list[Array]:
            received = [np.empty_like(each) for each in sent]
            wire(list(zip(peers, sent, strict=True)), list(zip(peers, received, strict=True)))
            return received

        with os.fdopen(os.memfd_create("orch-outbox"), "r+b") as file:
            handle, self._outbox = _open_outbox(file.fileno(), size)
            found = [_find_outbox(theirs, size) for theirs in exchange([handle] * len(peers))]
            # Two workers use shared memory only if each can read the other's outbox.
            mutual = exchange([np.array([bool(outbox)]) for outbox in found])
        self._peer_outboxes = {
            peer: outbox
            for peer, outbox, (sees_ours,) in zip(peers, found, mutual, strict=True)
            if outbox and sees_ours
        }
        is_first = rank - 1 not in self._peer_outboxes
        others = exchange([np.array([is_first])] * len(peers))
        firsts = [peer for peer, (starts_host,) in zip(peers, others, strict=True) if starts_host]
        if is_first:
            firsts.append(rank)
        self.hosts = [range(*ends) for ends in pairwise([*sorted(firsts), size])]

    def __len__(self) -> int:
        return len(self._peer_outboxes)

    def send_recv(self, sends: Messages, receives: Messages) -> list[Array]:
        """Return one array for each entry of `receives`.

        For a peer on another host, that is the given array, filled. For a peer on this host, it is
        a view of that peer's outbox, which is valid until the next exchange.
        """
        self._turn += 1
        local = self._peer_outboxes
        if self._outbox:
            self._outbox.fill(self._turn, [(peer, array) for peer, array in sends if peer in local])
        remote_sends = [(peer, array) for peer, array in sends if peer not in local]
        remote_receives = [(peer, array) for peer, array in receives if peer not in local]
        self._wire(remote_sends, remote_receives)
        start = time.monotonic()
        for outbox in local.values():
            while outbox.filled[0] < self._turn:
                time.sleep(min((time.monotonic() - start) / 20, _MAX_SLEEP))
                self._wire([], [])  # raises if the group was aborted meanwhile
        numbers = {peer: count() for peer in local}
        received = []
        for peer, array in receives:
            if peer in local:
                array = local[peer].message(self._turn, self._rank, next(numbers[peer]), array)
            received.append(array)
        return received


def _open_outbox(descriptor: int, ranks: int) -> tuple[Array, Outbox | None]:
    """Create this worker's outbox, and the handle by which peers find it: pid, descriptor, token.

    There is no outbox under a limit on address space. There is none on processors other than x86
    either, where a reader might see `filled` change before the messages are written.
    """
    with suppress(OSError):
        if os.uname().machine == "x86_64":
            os.ftruncate(descriptor, ALIGNMENT + 2 * _BUFFER_BYTES)
            outbox = Outbox(np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), ranks)
            outbox.token[:] = np.frombuffer(secrets.token_bytes(8 * _TOKEN_WORDS), np.int64)
            return np.array([os.getpid(), descriptor, *outbox.token]), outbox
    return np.zeros(2 + _TOKEN_WORDS, np.int64), None


def _find_outbox(handle: Array, ranks: int) -> Outbox | None:
    """Map a peer's outbox. Returns None if the peer is on another host or in another container."""
    path = "/proc/{}/fd/{}".format(*handle)
    with suppress(OSError, ValueError):
        if os.readlink(path).startswith("/memfd:orch-outbox"):
            with open(path, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            outbox = Outbox(np.frombuffer(memory, np.uint8), ranks)
            return outbox if np.array_equal(outbox.token, handle[2:]) else None
    return None
