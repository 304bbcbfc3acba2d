"""How the shards of one step become one total, the same on every worker."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from safetensors import numpy as safetensors

from orchestrator.core.tables.arrays import Array
from workers.collective.tree import on_host, share, subtrees, tree_sum


@dataclass(frozen=True)
class Partial:
    """What one shard adds to a step, or what they all add up to."""

    dense: Any  # one flat array or tensor; these are summed
    sparse: list[Array] = field(default_factory=list)  # ids and rows; these are joined
    interrupted: bool = False  # in a total: some worker was asked to stop


class Collectives(Protocol):
    """A group of workers, in which each call is made by all."""

    rank: int
    size: int

    def alltoall(self, array: Array, splits: list[int]) -> Array: ...

    def allgather(self, array: Array) -> Array: ...

    def broadcast(self, array: Array, root: int) -> Array: ...


class Exchange(Protocol):
    rank: int
    size: int
    held: range  # the shards that this worker computes

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        """The total over every shard, given a partial for each one held."""

    def gather(self, rows: Array) -> Array:
        """Every worker's rows, in the order of the workers."""

    def pool(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        """Every worker's arrays, of any shapes, in the order of the workers."""

    def spread(self, data: bytes | None, root: int) -> bytes:
        """The bytes of that worker."""


class LocalExchange:
    """One worker holds every shard."""

    def __init__(self, shards: int) -> None:
        self.rank, self.size, self.held = 0, 1, range(shards)

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        (dense,), sparse = _sum_held([self.held], partials)
        return Partial(dense, sparse, interrupt)

    def gather(self, rows: Array) -> Array:
        return rows

    def pool(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        return [arrays]

    def spread(self, data: bytes | None, root: int) -> bytes:
        assert data is not None
        return data


class GroupExchange:
    """Each worker sums its own subtrees, finishes one slice of the whole tree, and shares it."""

    _PIECE = 1 << 28  # bytes; Horovod counts a tensor's elements in 32 bits

    def __init__(self, shards: int, group: Collectives) -> None:
        self._group, self._root = group, range(shards)
        runs = [share(shards, rank, group.size) for rank in range(group.size)]
        self._nodes = [subtrees(run, self._root) for run in runs]
        self._summed = {node for nodes in self._nodes for node in nodes}
        self.rank, self.size, self.held = group.rank, group.size, runs[group.rank]

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        sums, sparse = _sum_held(self._nodes[self._group.rank], partials)
        slices, interrupted = self._trade_slices([on_host(each) for each in sums], interrupt)
        dense = self._group.allgather(tree_sum(self._root, iter(slices), self._summed))
        return Partial(dense, self._join(sparse) if sparse else [], interrupted)

    def gather(self, rows: Array) -> Array:
        return self._group.allgather(rows)

    def pool(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        packed = safetensors.save({name: np.asarray(a, order="C") for name, a in arrays.items()})
        framed = len(packed).to_bytes(8, "little") + packed
        rest = self._group.allgather(np.frombuffer(framed, np.uint8)).data
        peers = []
        while rest:
            end = 8 + int.from_bytes(rest[:8], "little")
            peers.append(safetensors.load(bytes(rest[8:end])))
            rest = rest[end:]
        return peers

    def spread(self, data: bytes | None, root: int) -> bytes:
        size = int(self._group.broadcast(np.array([len(data or b"")]), root)[0])
        whole = np.zeros(size, np.uint8) if data is None else np.frombuffer(data, np.uint8)
        starts = range(0, size, self._PIECE)
        pieces = (self._group.broadcast(whole[i : i + self._PIECE], root) for i in starts)
        return b"".join(piece.data for piece in pieces)

    def _trade_slices(self, sums: list[Array], interrupt: bool) -> tuple[list[Array], bool]:
        """Send each peer its slice of our sums, and get ours of everyone's. A flag rides along."""
        size, flag = self._group.size, np.array([interrupt], sums[0].dtype)
        cuts = [share(len(sums[0]), peer, size) for peer in range(size)]
        pieces = [p for cut in cuts for p in (*(s[cut.start : cut.stop] for s in sums), flag)]
        splits = [len(sums) * len(cut) + 1 for cut in cuts]
        received = self._group.alltoall(np.concatenate(pieces), splits)

        width = len(cuts[self._group.rank])
        ends = np.cumsum([len(nodes) * width + 1 for nodes in self._nodes])
        slices: list[Array] = []
        for nodes, message in zip(self._nodes, np.split(received, ends[:-1]), strict=True):
            slices.extend(message[:-1].reshape(len(nodes), width))
        return slices, bool(received[ends - 1].any())

    def _join(self, sparse: list[Array]) -> list[Array]:
        """Workers hold runs of shards, so the order of the workers is that of the shards."""
        peers = self.pool({str(i): array for i, array in enumerate(sparse)})
        return [np.concatenate([peer[str(i)] for peer in peers]) for i in range(len(sparse))]


def _sum_held(nodes: list[range], partials: Iterable[Partial]) -> tuple[list[Any], list[Array]]:
    """Sum as the partials come, so that few of their buffers are alive at once."""
    sparse = []

    def dense() -> Iterator[Any]:
        for partial in partials:
            sparse.append(partial.sparse)
            yield partial.dense

    leaves = dense()
    sums = [tree_sum(node, leaves) for node in nodes]
    return sums, [np.concatenate(parts) for parts in zip(*sparse, strict=True)]
