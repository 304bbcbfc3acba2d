"""Packing a shard's examples several to a row, so that less of the row is padding."""

from __future__ import annotations

import numpy as np

from orchestrator.formats.arrays import Array


def packed_rows(sources: Array, targets: Array, row_length: int) -> Array:
    """The row of each example, given the lengths of its two sides.

    Bucketing has made the examples' longer sides alike, so the padding lies on their shorter ones.
    They are sorted by how lopsided they are, and dealt to the rows back and forth. Every row then
    gets about the same length on each side.
    """
    order = np.lexsort([targets, sources - targets])

    def dealt(per_row: int) -> Array:
        row_count = -(-len(order) // per_row)
        rounds, places = np.divmod(np.arange(len(order)), row_count)
        rows = np.empty(len(order), np.int64)
        rows[order] = np.where(rounds % 2, row_count - 1 - places, places)
        return rows

    def size(rows: Array) -> float:
        width = np.bincount(rows, sources).max() + np.bincount(rows, targets).max()
        return float((rows.max() + 1) * width)

    # The examples may not share out evenly, so try a few fewer to a row; and no packing at all.
    most = max(1, row_length // int(max(sources.max(), targets.max())))
    return min(map(dealt, [1, *range(max(2, most - 2), most + 1)]), key=size)


def starts_within(rows: Array, lengths: Array) -> Array:
    """Where each example begins in its row. The examples of a row follow each other in order."""
    order = np.argsort(rows, kind="stable")
    before = np.cumsum(lengths[order]) - lengths[order]
    starts: Array = np.empty_like(before)
    starts[order] = before - before[np.searchsorted(rows[order], rows[order])]
    return starts
