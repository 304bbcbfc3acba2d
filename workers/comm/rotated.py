"""A group in which each worker stands in for another, to compute that one's shards again."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.comm.all_reduce import Collectives, exchange_into
from workers.comm.shared_memory import Messages


class RotatedGroup:
    """The same workers, each with the rank of the one that is `distance` places before it."""

    def __init__(self, group: Collectives, distance: int) -> None:
        self._group = group
        self._distance = distance
        self.size = group.size
        self.rank = (group.rank - distance) % group.size

    @property
    def hosts(self) -> list[range]:
        """A host's workers may no longer have consecutive ranks, so each counts as a host."""
        return [range(rank, rank + 1) for rank in range(self.size)]

    def send_recv(
        self, sends: Messages, receives: Messages, is_prompt: bool = False
    ) -> list[Array]:
        return self._group.send_recv(self._addressed(sends), self._addressed(receives), is_prompt)

    def broadcast(self, array: Array, root: int) -> Array:
        return self._group.broadcast(array, self._stand_in_for(root))

    def hand_over(self, ours: Any) -> Any:
        """Send an object to this worker's stand-in. Returns that of the worker it stands in for."""
        sent = np.frombuffer(pickle.dumps(ours), np.uint8)
        length = np.zeros(1, np.int64)
        self._pass_on(np.array([len(sent)], np.int64), length)
        received = np.empty(length[0], np.uint8)
        self._pass_on(sent, received)
        return pickle.loads(received.data)

    def _pass_on(self, sent: Array, received: Array) -> None:
        stand_in = self._stand_in_for(self._group.rank)
        exchange_into(self._group, [(stand_in, sent)], [(self.rank, received)], is_prompt=False)

    def _stand_in_for(self, rank: int) -> int:
        return (rank + self._distance) % self.size

    def _addressed(self, messages: Messages) -> Messages:
        return [(self._stand_in_for(rank), array) for rank, array in messages]
