"""Cutting a source's rows into blocks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain

import numpy as np

from workers.data import blocks
from workers.data.blocks import Columns, bytes_by_row, joined_columns, length_of, row_bytes, rows_of

_SLACK = 2  # how many times its usual size a block, or a window, may reach as rows grow longer


def cut(chunks: Iterator[Columns], run_format: int) -> tuple[Iterator[Columns], bool]:
    """Returns the blocks, and whether one window may be too small for them.

    The first chunk decides how many rows a block has. In a source that is larger than a window, a
    block also ends once it is too large. Blocks decide what a split holds out, so that rule is kept
    from smaller sources, and from runs of format 1.
    """
    first = next(chunks)
    rows = max(1, blocks.BLOCK_BYTES // row_bytes(first))
    chunks = chain([first], chunks)
    is_large = False
    if run_format > 1:
        chunks, is_large = _exceeds_a_window(chunks, rows)
    return _blocks(chunks, rows, _SLACK * blocks.BLOCK_BYTES if is_large else math.inf), is_large


def _exceeds_a_window(chunks: Iterator[Columns], block_rows: int) -> tuple[Iterator[Columns], bool]:
    """Reads ahead to find out, and returns all the chunks too."""
    ahead: deque[Columns] = deque()
    rows_left = blocks.WINDOW_BLOCKS * block_rows
    bytes_left = _SLACK * blocks.WINDOW_BLOCKS * blocks.BLOCK_BYTES
    for columns in chunks:
        ahead.append(columns)
        rows_left -= length_of(columns)
        bytes_left -= int(bytes_by_row(columns).sum())
        if min(rows_left, bytes_left) < 0:
            break
    freed_as_used = (ahead.popleft() for _ in range(len(ahead)))
    return chain(freed_as_used, chunks), min(rows_left, bytes_left) < 0


def _blocks(chunks: Iterator[Columns], most_rows: int, most_bytes: float) -> Iterator[Columns]:
    parts: list[Columns] = []  # of the block that is being filled
    rows_left, bytes_left = most_rows, most_bytes
    for columns in chunks:
        bounds = np.concatenate([[0], np.cumsum(bytes_by_row(columns))])
        start, length = 0, length_of(columns)
        while start < length:
            full_at = int(np.searchsorted(bounds, bounds[start] + bytes_left))
            stop = min(length, start + rows_left, full_at)
            parts.append(rows_of(columns, slice(start, stop)))
            rows_left -= stop - start
            bytes_left -= int(bounds[stop] - bounds[start])
            start = stop
            if min(rows_left, bytes_left) <= 0:
                yield joined_columns(parts)
                parts = []
                rows_left, bytes_left = most_rows, most_bytes
    if parts:
        yield joined_columns(parts)
