"""One fixed binary tree over the shards.

Floating-point addition is not associative, so a sum has the same bits everywhere only if its
brackets are the same. Here they depend only on the number of shards, and never on which worker
holds which shard. A node of the tree is the range of the shards under it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend.memory import aligned, on_host

Add = Callable[..., Any]  # takes two terms, and may be given an array `out`


def share(total: int, part: int, parts: int) -> range:
    """Cut `range(total)` into `parts` near-equal ranges, and return one. The last is a longest."""
    return range(total * part // parts, total * (part + 1) // parts)


def subtrees(held: range, node: range) -> list[range]:
    """The largest nodes under `node` that lie wholly inside `held`, left to right."""
    if max(held.start, node.start) >= min(held.stop, node.stop):
        return []
    if held.start <= node.start and node.stop <= held.stop:
        return [node]
    return [found for half in _halves(node) for found in subtrees(held, half)]


def held_by_rank(shards: int, workers: int, counts: Sequence[int] = ()) -> list[range]:
    """Each worker's consecutive shards: as many as `counts` says, or else a near-equal share."""
    if not counts:
        return [share(shards, rank, workers) for rank in range(workers)]
    assert (len(counts), sum(counts)) == (workers, shards)
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def subtrees_by_rank(shards: int, workers: int, counts: Sequence[int] = ()) -> list[list[range]]:
    """The nodes whose sums each worker can make from its own shards."""
    return [subtrees(held, range(shards)) for held in held_by_rank(shards, workers, counts)]


def add_on_host(left: Any, right: Any, out: Array | None = None) -> Any:
    """Add in NumPy, even tensors, because TensorFlow flushes denormal numbers to zero."""
    left = on_host(left)
    return np.add(left, on_host(right), out=aligned(left) if out is None else out)


def tree_sum(
    node: range,
    values: Iterator[Any],
    summed: Container[range] = (),
    add: Add = add_on_host,
    **last: Any,
) -> Any:
    """The sum at `node`, whose leaves `values` yields in order.

    A node that is in `summed` was summed elsewhere, so it counts as a leaf. The keywords in `last`,
    such as `out`, are passed to the final addition only.
    """
    if len(node) == 1 or node in summed:
        return next(values)
    left, right = _halves(node)
    left_sum = tree_sum(left, values, summed, add)
    right_sum = tree_sum(right, values, summed, add)
    return add(left_sum, right_sum, **last)


def _halves(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]
