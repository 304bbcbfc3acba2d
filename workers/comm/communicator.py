"""Summing the shards of one step into a total that is the same on every worker."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np
from safetensors import numpy as safetensors

from orchestrator.formats.arrays import Array
from workers.backend.memory import on_host
from workers.comm.all_reduce import Collectives, OrderedAllReduce, exchange_into
from workers.comm.streamed import add_when_read, awaited, readable
from workers.comm.tree import Add, add_on_host, held_by_rank, subtrees_by_rank, tree_sum

_MOST_FOR_ONE_EXCHANGE = 8  # workers, each of which sends its sums to every other


@dataclass(frozen=True)
class Partial:
    """One shard's contribution to a step, or the total over all shards."""

    dense: Any  # one flat array or tensor, which is summed over the shards
    sparse: list[Any] = field(default_factory=list)  # ids and rows, which are concatenated
    interrupted: bool = False  # set in a total if any worker was asked to stop


class Communicator(Protocol):
    rank: int
    size: int
    held: range  # the shards that this worker computes
    spans_hosts: bool  # if so, `reduce` takes `Streamed` buffers, and sends each part when ready

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        """The total over all shards, given one partial for each shard in `held`."""

    def sum_small(self, parts: Sequence[Array]) -> Array:
        """The same sum for a short flat array of each shard, on the host and with less latency."""

    def all_gather_rows(self, rows: Array) -> Array:
        """Every worker's rows, in the order of the workers."""

    def all_gather(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        """Every worker's arrays, of any shapes, in the order of the workers."""

    def broadcast(self, data: bytes | None, root: int) -> bytes:
        """Return the `data` of the worker whose rank is `root`, on every worker."""


class LocalCommunicator:
    """The communicator of a lone worker, which computes every shard."""

    spans_hosts = False

    def __init__(self, shards: int) -> None:
        self.rank = 0
        self.size = 1
        self.held = range(shards)

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        (dense,), sparse = sum_held([self.held], partials, add_on_host)
        return Partial(dense, list(map(_concatenate_on_host, sparse)), interrupt)

    def sum_small(self, parts: Sequence[Array]) -> Array:
        total: Array = tree_sum(self.held, iter(parts), add=np.add)
        return total

    def all_gather_rows(self, rows: Array) -> Array:
        return rows

    def all_gather(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        return [arrays]

    def broadcast(self, data: bytes | None, root: int) -> bytes:
        assert data is not None
        return data


ALONE: Communicator = LocalCommunicator(1)


class GroupCommunicator:
    """The communicator of several workers. Each holds consecutive shards."""

    def __init__(
        self, shards: int, group: Collectives, add: Add = add_on_host, counts: Sequence[int] = ()
    ) -> None:
        """`counts` says how many shards each worker holds. By default they share them evenly."""
        held = held_by_rank(shards, group.size, counts)
        self._group = group
        self._add = partial(add_when_read, add)
        self._all_reduce = OrderedAllReduce(held, group, add)
        self._all_reduce_on_host = OrderedAllReduce(held, group)
        self._root = range(shards)
        self._nodes = subtrees_by_rank(shards, group.size, counts)
        self._summed = set(chain(*self._nodes))
        self.spans_hosts = len(group.hosts) > 1
        self.rank = group.rank
        self.size = group.size
        self.held = held[group.rank]
        self._peers = [peer for peer in range(group.size) if peer != group.rank]

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        sums, sparse = sum_held(self._all_reduce.nodes, partials, self._add)
        total, interrupted = self._all_reduce(list(map(readable, sums)), interrupt)
        ours = list(map(_concatenate_on_host, sparse))
        return Partial(total, self._concatenate_sparse(ours) if ours else [], interrupted)

    def sum_small(self, parts: Sequence[Array]) -> Array:
        """In a small group, every worker finishes the tree itself, after a single exchange."""
        leaves = iter(parts)
        ours = [tree_sum(node, leaves, add=np.add) for node in self._all_reduce.nodes]
        if self.size > _MOST_FOR_ONE_EXCHANGE:
            return self._all_reduce_on_host(ours, interrupt=False)[0]
        sums = [np.empty((len(nodes), len(parts[0])), parts[0].dtype) for nodes in self._nodes]
        sums[self.rank][...] = ours
        self._all_gather_into(sums[self.rank], sums)
        total: Array = tree_sum(self._root, chain(*sums), self._summed, np.add)
        return total

    def all_gather_rows(self, rows: Array) -> Array:
        counts = np.full((self.size, 1), len(rows))
        self._all_gather_into(counts[self.rank], list(counts))
        whole = np.empty((counts.sum(), *rows.shape[1:]), rows.dtype)
        parts = np.split(whole, np.cumsum(counts)[:-1])
        parts[self.rank][...] = rows
        self._all_gather_into(parts[self.rank], parts, is_prompt=True)
        return whole

    def all_gather(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        packed = safetensors.save({name: np.asarray(a, order="C") for name, a in arrays.items()})
        framed = len(packed).to_bytes(8, "little") + packed
        rest = self.all_gather_rows(np.frombuffer(framed, np.uint8)).data
        peers = []
        while rest:
            end = 8 + int.from_bytes(rest[:8], "little")
            peers.append(safetensors.load(bytes(rest[8:end])))
            rest = rest[end:]
        return peers

    def broadcast(self, data: bytes | None, root: int) -> bytes:
        size = int(self._group.broadcast(np.array([len(data or b"")]), root)[0])
        whole = np.zeros(size, np.uint8) if data is None else np.frombuffer(data, np.uint8)
        return self._group.broadcast(whole, root).tobytes() if size else b""

    def _all_gather_into(self, ours: Array, parts: list[Array], is_prompt: bool = False) -> None:
        """Send `ours` to every peer, and fill `parts[peer]` with the array that each peer sends."""
        sends = [(peer, ours) for peer in self._peers]
        receives = [(peer, parts[peer]) for peer in self._peers]
        exchange_into(self._group, sends, receives, is_prompt)

    def _concatenate_sparse(self, sparse: list[Array]) -> list[Array]:
        """Each worker holds consecutive shards, so the order of ranks is the order of shards."""
        peers = self.all_gather({str(i): array for i, array in enumerate(sparse)})
        return [np.concatenate([peer[str(i)] for peer in peers]) for i in range(len(sparse))]


def without_overlap(group: Communicator) -> Communicator:
    """The same group, for which a stage's results come whole, and are never `Streamed`."""
    plain = copy.copy(group)
    plain.spans_hosts = False
    return plain


def sum_held(
    nodes: list[range], partials: Iterable[Partial], add: Add
) -> tuple[list[Any], list[Sequence[Any]]]:
    """The sum at each of those nodes of the tree, and the shards' parts of each sparse array.

    Partials are added as they arrive, so that few of their buffers are alive at once.
    """
    sparse = []

    def dense() -> Iterator[Any]:
        for each in partials:
            sparse.append(each.sparse)
            yield each.dense

    leaves = dense()
    sums = [tree_sum(node, leaves, add=add) for node in nodes]
    return sums, list(zip(*sparse, strict=True))


def _concatenate_on_host(parts: Sequence[Any]) -> Array:
    return np.concatenate([on_host(awaited(part)) for part in parts])
