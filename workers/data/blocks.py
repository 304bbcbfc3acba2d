"""A source's rows as a sequence of blocks: taking subsets of them, and finding a row to blame."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Protocol, Self

import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array, is_ragged, items_of, ragged
from orchestrator.formats.integers import EXACT_IN_FLOAT32, Extent, concatenated
from workers.data.batching import Batching
from workers.data.order import Stream, generator

BLOCK_BYTES = 2 << 20
WINDOW_BLOCKS = 64

Columns = dict[str, Array]
Stamps = dict[str, Any]  # by source: what identifies its content, and notes from reading it


class Reader(Protocol):
    """Finds a step's rows, and keeps in memory those that the next steps need."""

    def hold(self, shards: range) -> None:
        """Let go of the rows of all other shards."""

    def take(self, epoch: int, index: int, shards: range) -> list[Columns | None]:
        """Each shard's rows of an epoch's batch, or None if it has none."""

    def places(self, epoch: int, index: int, shard: int) -> list[str]:
        """The file and row that each of a shard's rows came from."""


class Blocks:
    """The rows of a job's sources, or the subset of them that a split selected.

    They are either prepared (`block_file.py`) or streamed (`stream/blocks.py`).
    """

    counts: list[int]  # of each block's rows that are in the subset
    stamps: Stamps
    dtypes: dict[str, np.dtype[Any]]
    longest: dict[str, int]  # of lists that differ in length
    extents: dict[str, Extent]
    _mask: Callable[[int], Array] | None = None  # a block's rows that are in the subset

    @property
    def rows(self) -> int:
        return sum(self.counts)

    @property
    def large(self) -> list[str]:
        """The columns of whole numbers that float32 would round."""
        extents = self.extents.items()
        return [n for n, each in extents if each.is_whole and each.magnitude > EXACT_IN_FLOAT32]

    @property
    def sample(self) -> Blocks:
        """Rows that are quick to read: all of them, if they are prepared."""
        return self

    def load(
        self, blocks: Sequence[int], names: Sequence[str] | None = None, wanted: Array | None = None
    ) -> Columns:
        """Those blocks' rows, one block after another. `wanted` is a mask of the rows to keep."""
        raise NotImplementedError

    def take(self, rows: Array) -> Columns:
        """The rows with those indices."""
        raise NotImplementedError

    def reader(
        self,
        batching: Batching,
        seed: int | None,
        encode: Callable[[Columns], Columns],
        epochs: int,
    ) -> Reader:
        """A reader of encoded batches. With no seed, the rows keep their order.

        It fetches nothing in advance for an epoch past `epochs`.
        """
        raise NotImplementedError

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """Hold out that fraction of the rows, at random. Returns (kept, held out)."""
        held = self._counts_to_hold(fraction)
        stream = Stream.CAP if self._mask else Stream.SPLIT
        return self._partition(
            held, lambda b: generator(seed, stream, b).permutation(self.counts[b]) < held[b]
        )

    def split_by(self, masks: Iterable[Array]) -> tuple[Self, Self]:
        """Like `split`, given a mask of the rows to hold out for each block."""
        bits = [np.packbits(mask) for mask in masks]
        held = [int(np.bitwise_count(each).sum()) for each in bits]
        return self._partition(
            held, lambda b: np.unpackbits(bits[b], count=self.counts[b]).view(bool)
        )

    def capped(self, most: int | None, seed: int) -> Self:
        """At most that many rows, drawn at random."""
        if not most or most >= self.rows:
            return self
        _, drawn = self.split(most / self.rows, seed)
        return drawn

    def first(self, name: str, is_it: Callable[[Any], bool]) -> str | None:
        """The file, row and value of a column's first cell that passes `is_it`, in any split."""
        return self._first_in(self._searched_blocks(), name, is_it)

    def first_item(self, name: str, which: Callable[[Array], Array]) -> tuple[Any, str] | None:
        """Like `first`, but looks inside lists, and returns the item too. `which` makes a mask."""
        whole = self._unsplit()
        for block in self._searched_blocks():
            rows = whole.load([block], [name])[name]
            if which(items_of(rows) if is_ragged(rows) else rows).any():
                for row in range(len(rows)):
                    items = rows[row] if is_ragged(rows) else rows[row : row + 1]
                    if found := items[which(items)].tolist():
                        return found[0], self._describe_cell(block, row, found[0])
        return None

    def places(self, blocks: Array, rows: Array) -> list[str]:
        """The file and row that each came from, given its block and its index in that block."""
        if mask := self._mask:
            rows = rows.copy()
            for block in np.unique(blocks).tolist():
                rows[blocks == block] = np.flatnonzero(mask(block))[rows[blocks == block]]
        return list(map(self._place, blocks.tolist(), rows.tolist()))

    def _first_in(
        self, blocks: Sequence[int], name: str, is_it: Callable[[Any], bool]
    ) -> str | None:
        for block in blocks:
            for row, value in enumerate(self._cells(block, name)):
                if is_it(value):
                    return self._describe_cell(block, row, value)
        return None

    def _searched_blocks(self) -> Sequence[int]:
        return range(len(self.counts))

    def _cells(self, block: int, name: str) -> list[Any]:
        """A column of a whole block, as Python's values."""
        raise NotImplementedError

    def _place(self, block: int, row: int) -> str:
        """The file and row that a row of a whole block came from."""
        raise NotImplementedError

    def _unsplit(self) -> Self:
        """A copy that reads all the rows of each block. Its `counts` are still the subset's."""
        whole = copy.copy(self)
        whole._mask = None
        return whole

    def _describe_cell(self, block: int, row: int, value: Any) -> str:
        shown = "a missing value" if value is None or value != value else f"{value!r:.40}"
        return f"{self._place(block, row)}, holds {shown}"

    def _counts_to_hold(self, fraction: float) -> list[int]:
        return shares_of(self.counts, fraction)

    def _partition(self, held: list[int], is_held: Callable[[int], Array]) -> tuple[Self, Self]:
        if not 0 < sum(held) < self.rows:
            message = f"of {self.rows} rows, this leaves none to train or none to evaluate on."
            raise JobError(message, "data.eval_fraction")

        def mask(wanted: bool, block: int) -> Array:
            ours = self._mask(block) if self._mask else np.ones(self.counts[block], bool)
            ours[np.flatnonzero(ours)] = is_held(block) == wanted
            return ours

        kept, held_out = copy.copy(self), copy.copy(self)
        kept.counts = [count - out for count, out in zip(self.counts, held, strict=True)]
        held_out.counts = held
        kept._mask = partial(mask, False)
        held_out._mask = partial(mask, True)
        return kept, held_out


def shares_of(counts: Sequence[int], fraction: float) -> list[int]:
    """That fraction of each count, rounded so that the total is right to within one."""
    ends = [round(fraction * end) for end in accumulate(counts, initial=0)]
    return [after - before for before, after in pairwise(ends)]


def length_of(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def row_bytes(columns: Columns) -> int:
    """A row's nominal size. It ignores dtypes, so all file formats give the same order of rows."""

    def size(array: Array) -> int:
        if array.dtype != object:
            return 4 * math.prod(array.shape[1:])
        first = array[:64]
        if is_ragged(array):
            return 128 + 4 * sum(row.size for row in first) // len(first)
        total = sum(64 + len(v) if isinstance(v, str | bytes) else 64 for v in first.flat)
        return total // len(first)

    return max(1, sum(map(size, columns.values())))


def bytes_by_row(columns: Columns) -> Array:
    """The nominal size of each row. `row_bytes` estimates their mean from the first few."""

    def size(cell: Any) -> int:
        if isinstance(cell, np.ndarray):
            return 128 + (sum(map(size, cell.flat)) if cell.dtype == object else 4 * cell.size)
        return 64 + len(cell) if isinstance(cell, str | bytes) else 64

    uneven = [array for array in columns.values() if array.dtype == object]
    even = sum(4 * math.prod(a.shape[1:]) for a in columns.values() if a.dtype != object)
    sizes = np.full(length_of(columns), even)
    for array in uneven:
        if set(map(type, array)) <= {str, bytes}:  # the usual case, with no Python call for a row
            sizes += 64 + np.fromiter(map(len, array), np.int64, len(array))
        else:
            sizes += np.fromiter(map(size, array), np.int64, len(array))
    return sizes


def is_number(value: Any) -> bool:
    try:
        np.asarray(value, float)
    except (TypeError, ValueError):
        return False
    return str(value).isascii()


def joined(parts: list[Array]) -> Array:
    """Concatenate arrays. If their rows differ in length, the result is ragged."""
    parts = [part for part in parts if len(part)] or parts
    if any(is_ragged(part) or part.shape[1:] != parts[0].shape[1:] for part in parts):
        return ragged(row for part in parts for row in part)
    return concatenated(parts)


def joined_columns(parts: Sequence[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    return {name: joined([part[name] for part in parts]) for name in parts[0]}


def rows_of(columns: Columns, rows: Array | slice) -> Columns:
    return {name: array[rows] for name, array in columns.items()}
