"""Cutting a file's rows into chunks of about some size.

A source's first chunk decides the size of its blocks, and so the order of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")


def chunked(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield lists of consecutive items. Each ends with the item that takes it past the limit."""
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size > limit:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def sliced(table: pa.Table | pa.RecordBatch, chunk_bytes: int) -> Iterator[pa.Table]:
    """Yield slices with equal numbers of rows, and about that many bytes."""
    rows = max(1, chunk_bytes * len(table) // max(1, table.nbytes))
    for start in range(0, len(table), rows):
        yield pa.table(table.slice(start, rows))
