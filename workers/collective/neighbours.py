"""Workers on one host hand large arrays over in shared memory, and send only where they lie."""

from __future__ import annotations

import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from orchestrator.core.tables.arrays import Array
from workers.collective.tree import ALIGNMENT

Messages = Sequence[tuple[int, Array]]  # each with the rank of the peer at its other end
Wire = Callable[[Messages, Messages], None]  # sends the first, and fills the second

SMALLEST = 1 << 15  # bytes; anything smaller goes as fast through a socket
_TRAY = 1 << 35  # bytes of address space. Only what is used takes memory.
_MARK = 2  # random words that start an outbox, by which its reader knows that it has the right one


class Neighbours:
    """Each has an outbox with two trays, which it fills in turns and the others read.

    In every trade each worker hears from every other. So by the time that one fills a tray again,
    all have begun the trade in between, and are done with what the tray held.
    """

    def __init__(self, rank: int, size: int, wire: Wire) -> None:
        """Every worker of the group makes one, at the same time."""
        self._wire, self._turn = wire, 0
        peers = [peer for peer in range(size) if peer != rank]

        def tell(said: Sequence[Array]) -> list[Array]:
            heard = [np.empty_like(each) for each in said]
            wire(list(zip(peers, said, strict=True)), list(zip(peers, heard, strict=True)))
            return heard

        with os.fdopen(os.memfd_create("orch-outbox"), "r+b") as file:
            card, self._outbox = _open_outbox(file.fileno())
            found = [_find_outbox(theirs) for theirs in tell([card] * len(peers))]
            mutual = tell([np.array([outbox is not None]) for outbox in found])
        self._outboxes = {
            peer: outbox
            for peer, outbox, (sees_ours,) in zip(peers, found, mutual, strict=True)
            if outbox is not None and sees_ours
        }

    def __len__(self) -> int:
        return len(self._outboxes)

    def trade(self, sends: Messages, receives: Messages) -> list[Array]:
        """What was received: each given array, filled; or in its place a view of the sender's,
        which holds until the next trade."""
        self._turn ^= 1
        end, places, outgoing = ALIGNMENT + self._turn * _TRAY, dict[int, int](), []
        for peer, array in sends:
            if (is_near := self._is_near(peer, array)) and id(array) not in places:
                places[id(array)] = end
                _view(self._outbox, end, array)[...] = array
                end += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
            outgoing.append((peer, np.array([places[id(array)]]) if is_near else array))
        incoming = [(p, np.empty(1, int) if self._is_near(p, a) else a) for p, a in receives]
        self._wire(outgoing, incoming)
        return [
            array if got is array else _view(self._outboxes[peer], int(got[0]), array)
            for (peer, array), (_, got) in zip(receives, incoming, strict=True)
        ]

    def _is_near(self, peer: int, array: Array) -> bool:
        return peer in self._outboxes and array.nbytes >= SMALLEST


def _open_outbox(descriptor: int) -> tuple[Array, Array]:
    """With the card by which neighbours find it. Under a limit on address space there is none."""
    mark = np.frombuffer(secrets.token_bytes(8 * _MARK), np.int64)
    try:
        os.ftruncate(descriptor, ALIGNMENT + 2 * _TRAY)
        outbox = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    except OSError:
        return np.array([0, 0, *mark]), np.empty(0, np.uint8)
    _view(outbox, 0, mark)[:] = mark
    return np.array([os.getpid(), descriptor, *mark]), outbox


def _find_outbox(card: Array) -> Array | None:
    """None if its owner is on another host, or in another container."""
    path, mark = "/proc/{}/fd/{}".format(*card), card[-_MARK:]
    with suppress(OSError, ValueError):
        if os.readlink(path).startswith("/memfd:orch-outbox"):
            with open(path, "rb") as file:
                outbox = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
            return outbox if np.array_equal(_view(outbox, 0, mark), mark) else None
    return None


def _view(outbox: Array, start: int, like: Array) -> Array:
    return outbox[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
