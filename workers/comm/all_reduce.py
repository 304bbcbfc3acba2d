"""An all-reduce that keeps the order of additions of `tree.py`, and sums within each host first.

It has two levels, and each is a reduce-scatter: every member of a team receives one slice of the
others' sums, and adds them.

1. The workers of a host are a team. Each ends with one slice of the host's sums.
2. The workers that hold the same slice, one on each host, are a team. They finish the tree.

All-gathers then share the total, through the same teams in reverse. So the bytes between hosts are
those that one worker on each host would send.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Protocol

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend.memory import aligned
from workers.comm.shared_memory import Messages
from workers.comm.streamed import Streamed
from workers.comm.tree import Add, add_on_host, subtrees, tree_sum

# A longer buffer is summed in buckets of this size, which bounds the memory for receiving.
_BUCKET_BYTES = 1 << 25
# A streamed buffer has smaller ones, so that the first can leave while the others are computed.
# Each costs two round trips, so no other buffer has.
_STREAMED_BUCKETS = 32
SMALLEST_BUCKET_BYTES = 1 << 20

# Flags that travel with the sums. After a bucket, every worker has those that any worker set.
_INTERRUPT, _STREAMED = 1, 2


class Collectives(Protocol):
    """A group of workers. Every worker must make each call."""

    rank: int
    size: int

    @property
    def hosts(self) -> list[range]:
        """The ranks, in runs of workers that share memory."""

    def send_recv(
        self, sends: Messages, receives: Messages, is_prompt: bool = False
    ) -> list[Array]:
        """Send some contiguous arrays, and receive others.

        Each returned array is either the buffer from `receives`, filled, or a view that is valid
        only until the next call. `is_prompt` says that this call directly follows another, so its
        time includes no waiting for slow peers.
        """

    def broadcast(self, array: Array, root: int) -> Array: ...


@dataclass(frozen=True)
class _Team:
    """Workers that sum one span of a bucket together."""

    nodes: dict[int, list[range]]  # by rank: the subtrees whose sums that member brings
    start: Fraction  # the span, as shares of the bucket's length
    stop: Fraction

    def slices(self, length: int) -> dict[int, slice]:
        """By rank, the part of the bucket that each member sums."""
        width = (self.stop - self.start) / len(self.nodes)
        edges = [math.floor(length * (self.start + i * width)) for i in range(len(self.nodes) + 1)]
        return {rank: slice(*ends) for rank, ends in zip(self.nodes, pairwise(edges), strict=True)}


@dataclass(frozen=True)
class _Level:
    teams: list[_Team]  # those that this worker is in
    nodes: list[range]  # the subtrees whose sums they make


class OrderedAllReduce:
    def __init__(self, held: list[range], group: Collectives, add: Add = add_on_host) -> None:
        """`held` has each worker's shards."""
        self._group = group
        self._add = add
        self._rank = group.rank
        self._levels = _levels(held, group.hosts, group.rank)
        self._slices: dict[int, list[list[dict[int, slice]]]] = {}  # by length, level and team
        self.nodes = subtrees(held[group.rank], range(held[-1].stop))

    def __call__(self, sums: Sequence[Array | Streamed], interrupt: bool) -> tuple[Array, bool]:
        """Take this worker's sum at each of its `nodes`.

        Returns the total, and whether any worker was asked to stop.
        """
        # A `Streamed` sum is no array. This view has its length and type, and takes no memory.
        like = np.broadcast_to(np.zeros((), sums[0].dtype), len(sums[0]))
        total = aligned(like)
        flags = _INTERRUPT if interrupt else 0
        if any(isinstance(each, Streamed) for each in sums):
            flags |= _STREAMED
        # The buckets go from the end to the start, as the backward pass does. Until the first has
        # gone, a worker can't tell whether another host streams.
        stop, is_streamed = len(total), len(self._group.hosts) > 1
        while True:
            bucket = slice(max(0, stop - _bucket_length(total, is_streamed)), stop)
            flags = self._sum_bucket([each[bucket] for each in sums], total[bucket], flags)
            if bucket.start == 0:
                return total, bool(flags & _INTERRUPT)
            stop, is_streamed = bucket.start, bool(flags & _STREAMED)

    def _sum_bucket(self, sums: list[Array], total: Array, flags: int) -> int:
        length = len(total)
        if length not in self._slices:
            self._slices[length] = [
                [team.slices(length) for team in level.teams] for level in self._levels
            ]
        levels = list(zip(self._levels, self._slices[length], strict=True))
        for level, slices in levels:
            is_last = level is self._levels[-1]
            results = [total] if is_last else [np.empty_like(total) for _ in level.nodes]
            flags = self._reduce_scatter(level, slices, sums, results, flags)
            sums = results
        for _, slices in reversed(levels):
            self._all_gather(slices, total)
        return flags

    def _reduce_scatter(
        self,
        level: _Level,
        slices: list[dict[int, slice]],
        sums: list[Array],
        results: list[Array],
        flags: int,
    ) -> int:
        """Fill this worker's slices of `results`, and return the flags of its teams."""
        flag = np.array([flags], np.uint8)
        sends, receives = [], []
        for team, parts in zip(level.teams, slices, strict=True):
            ours = sums[0][parts[self._rank]]
            for peer in self._peers(parts):
                sends += [(peer, flag), *((peer, each[parts[peer]]) for each in sums)]
                receives.append((peer, np.empty_like(flag)))
                receives += [(peer, np.empty_like(ours)) for _ in team.nodes[peer]]
        received = iter(self._group.send_recv(sends, receives))

        for team, parts in zip(level.teams, slices, strict=True):
            part = parts[self._rank]
            leaves: dict[range, Array] = {}
            for rank, nodes in team.nodes.items():
                if rank == self._rank:
                    leaves |= {node: each[part] for node, each in zip(nodes, sums, strict=True)}
                else:
                    flags |= int(next(received)[0])
                    leaves |= {node: next(received) for node in nodes}
            in_order = iter(leaves.values())
            for node, result in zip(level.nodes, results, strict=True):
                if node in leaves:
                    result[part] = next(in_order)
                else:
                    tree_sum(node, in_order, leaves, self._add, out=result[part])
        return flags

    def _all_gather(self, slices: list[dict[int, slice]], total: Array) -> None:
        sends, receives = [], []
        for parts in slices:
            ours = total[parts[self._rank]]
            sends += [(peer, ours) for peer in self._peers(parts)]
            receives += [(peer, total[parts[peer]]) for peer in self._peers(parts)]
        exchange_into(self._group, sends, receives, is_prompt=True)

    def _peers(self, parts: dict[int, slice]) -> Iterator[int]:
        return (rank for rank in parts if rank != self._rank)


def _bucket_length(total: Array, is_streamed: bool) -> int:
    size = _BUCKET_BYTES
    if is_streamed:
        size = min(size, max(SMALLEST_BUCKET_BYTES, total.nbytes // _STREAMED_BUCKETS))
    return size // total.itemsize


def exchange_into(group: Collectives, sends: Messages, receives: Messages, is_prompt: bool) -> None:
    """Like `send_recv`, but every array of `receives` is filled, even from shared memory."""
    received = group.send_recv(sends, receives, is_prompt)
    for (_, array), theirs in zip(receives, received, strict=True):
        if theirs is not array:
            array[...] = theirs


def _levels(held: list[range], hosts: list[range], rank: int) -> list[_Level]:
    """This worker's teams. A level is left out if no worker would have a peer in it."""
    root = range(held[-1].stop)
    size = hosts[-1].stop

    def nodes_of(ranks: range) -> list[range]:
        return subtrees(range(held[ranks[0]].start, held[ranks[-1]].stop), root)

    levels = []
    home = next(host for host in hosts if rank in host)
    if len(hosts) < size:
        members = {member: nodes_of(range(member, member + 1)) for member in home}
        levels.append(_Level([_Team(members, Fraction(0), Fraction(1))], nodes_of(home)))
    if len(hosts) > 1:
        # Hosts may have different numbers of workers, so cut wherever any host's slices meet.
        edges = sorted({Fraction(i, len(host)) for host in hosts for i in range(len(host) + 1)})
        teams = [
            _Team({host[int(start * len(host))]: nodes_of(host) for host in hosts}, start, stop)
            for start, stop in pairwise(edges)
        ]
        levels.append(_Level([team for team in teams if rank in team.nodes], [root]))
    return levels
