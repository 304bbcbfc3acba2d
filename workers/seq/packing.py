"""Packing a shard's examples several to a row, so that less of the row is padding."""

from __future__ import annotations

import numpy as np

from orchestrator.formats.arrays import Array


def packed_rows(sources: Array, targets: Array, row_length: int) -> Array:
    """The row of each example, given the lengths of its two sides.

    The longest examples go first, each to the row that it leaves shortest. So all rows end up about
    equally long on both sides, and an example with a short source meets one with a short target.
    """
    row_count = -(-int(max(sources.sum(), targets.sum())) // row_length)
    unpacked = np.arange(len(sources))
    if row_count >= len(sources):
        return unpacked
    rows = np.empty(len(sources), np.int64)
    of_sources, of_targets = np.zeros((2, row_count), np.int64)
    for example in np.argsort(-(sources + targets), kind="stable").tolist():
        source, target = sources[example], targets[example]
        rows[example] = row = np.maximum(of_sources + source, of_targets + target).argmin()
        of_sources[row] += source
        of_targets[row] += target
    size = row_count * (of_sources.max() + of_targets.max())
    return rows if size < len(sources) * (sources.max() + targets.max()) else unpacked


def starts_within(rows: Array, lengths: Array) -> Array:
    """Where each example begins in its row. The examples of a row follow each other in order."""
    order = np.argsort(rows, kind="stable")
    before = np.cumsum(lengths[order]) - lengths[order]
    starts: Array = np.empty_like(before)
    starts[order] = before - before[np.searchsorted(rows[order], rows[order])]
    return starts
