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
    per_row = max(1, row_length // int(max(sources.max(), targets.max())))
    row_count = -(-len(sources) // per_row)
    rounds, places = np.divmod(np.arange(len(sources)), row_count)
    rows = np.empty(len(sources), np.int64)
    rows[np.lexsort([targets, sources - targets])] = np.where(
        rounds % 2, row_count - 1 - places, places
    )
    return rows


def starts_within(rows: Array, lengths: Array) -> Array:
    """Where each example begins in its row. The examples of a row follow each other in order."""
    order = np.argsort(rows, kind="stable")
    before = np.cumsum(lengths[order]) - lengths[order]
    starts: Array = np.empty_like(before)
    starts[order] = before - before[np.searchsorted(rows[order], rows[order])]
    return starts
