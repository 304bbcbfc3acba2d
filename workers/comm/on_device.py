"""The ordered sum of workers that have GPUs. Under NCCL, its gradients never leave them.

The tree is that of `tree.py`, but TensorFlow does the additions. It does them eagerly, one at a
time, because in a graph its optimizer would reorder them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator, Partial, sum_held
from workers.comm.tree import subtrees_by_rank, tree_sum


def add_on_device(left: Any, right: Any, out: Array | None = None) -> Any:
    """Even what has come over Gloo is added on the device: it may flush denormal numbers."""
    total = tf.add(left, right)
    if out is None:
        return total
    out[...] = on_host(total)
    return out


class HorovodGroup(Protocol):
    def calling(self, is_prompt: bool = False) -> AbstractContextManager[Any]:
        """Horovod's module, for one collective."""


class DeviceCommunicator:
    """Sends gradients through NCCL. All other data goes through `host`."""

    spans_hosts = False  # Horovod's collectives take only whole tensors

    def __init__(
        self, shards: int, host: Communicator, group: HorovodGroup, counts: Sequence[int] = ()
    ) -> None:
        self._host = host
        self._group = group
        self._root = range(shards)
        self.rank = host.rank
        self.size = host.size
        self.held = host.held
        self._nodes = subtrees_by_rank(shards, self.size, counts)
        self._summed = {node for nodes in self._nodes for node in nodes}

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        sums, sparse = sum_held(self._nodes[self.rank], partials, tf.add)
        ours = [tf.concat(list(parts), 0) for parts in sparse]
        if self.size == 1:
            return Partial(sums[0], ours, interrupt)
        total, interrupt = self._all_reduce(sums, interrupt)
        return Partial(total, list(map(self._concatenate_workers, ours)), interrupt)

    def sum_small(self, parts: Sequence[Array]) -> Array:
        return self._host.sum_small(parts)

    def all_gather_rows(self, rows: Array) -> Array:
        return self._host.all_gather_rows(rows)

    def all_gather(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        return self._host.all_gather(arrays)

    def broadcast(self, data: bytes | None, root: int) -> bytes:
        return self._host.broadcast(data, root)

    def _all_reduce(self, sums: list[Any], interrupt: bool) -> tuple[tf.Tensor, bool]:
        """Each worker finishes the tree for one slice. The slices are gathered with stop flags."""
        length = len(sums[0])
        width = -(-length // self.size)  # rounded up
        padding = [[0, width * self.size - length]]
        by_peer = tf.concat([tf.reshape(tf.pad(s, padding), [self.size, width]) for s in sums], 1)
        # Wait for the GPU now, so that its work isn't timed as a collective.
        on_host(by_peer[0, :1])
        with self._group.calling() as horovod:
            slices, _ = horovod.alltoall(tf.reshape(by_peer, [-1, width]), [len(sums)] * self.size)
        ours = tree_sum(self._root, iter(tf.unstack(slices)), self._summed, tf.add)
        flagged = tf.concat([ours, tf.constant([float(interrupt)], ours.dtype)], 0)
        with self._group.calling(is_prompt=True) as horovod:
            whole = horovod.allgather(flagged[None])
            interrupt = bool(on_host(whole[:, width]).any())
        return tf.reshape(whole[:, :width], [-1])[:length], interrupt

    def _concatenate_workers(self, rows: tf.Tensor) -> tf.Tensor:
        with self._group.calling() as horovod:
            return horovod.allgather(rows)
