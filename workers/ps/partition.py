"""One server's rows of one table, each with its optimizer slots beside it."""

from __future__ import annotations

import threading

import numpy as np

from orchestrator.formats.arrays import Array
from workers.ps.catalog import Table

Sparse = tuple[Array, Array]  # ids, and a row for each


def merged(ids: Array, rows: Array) -> Sparse:
    """Each id once, in rising order, with the sum of its rows in the order that they came."""
    order = np.argsort(ids, kind="stable")
    starts = np.flatnonzero(np.diff(ids[order], prepend=-1))
    sums = rows.take(order[starts], 0)
    # `reduceat` is slow, so it gets only the ids that repeat.
    counts = np.diff(starts, append=len(ids))
    repeats = counts > 1
    if repeats.any():
        repeated_rows = rows.take(order[repeats.repeat(counts)], 0)
        sums[repeats] = np.add.reduceat(repeated_rows, counts[repeats].cumsum() - counts[repeats])
    return ids[order[starts]], sums


class TablePartition:
    def __init__(self, table: Table, units: range, with_slots: bool) -> None:
        self.table = table
        self.units = units  # this server's. `units.stop` is their number over all servers.
        self._depth = -(-table.rows // units.stop)  # rows in a unit
        parts = 1 + with_slots * len(table.rule.slots)
        self._blocks = np.empty((len(units), self._depth, parts, table.width), np.float32)
        self._values = self._blocks.reshape(-1, parts, table.width)
        self._written = np.zeros(len(self._values), bool)  # a mask, since `unsaved` was last called
        self._unsaved = np.zeros_like(self._written)
        self._lock = threading.Lock()  # a checkpoint is read on another thread
        self._changed: Array | None = None  # a mask of the rows written since the snapshot
        self._before: list[Sparse] = []  # those rows' places, and their values at the snapshot

    def initialize(self, unit: int, random: np.random.Generator) -> None:
        block, width = self._blocks[self.units.index(unit)], self.table.width
        block[:, 0] = self.table.start.draw(random, self._depth * width).reshape(-1, width)
        block[:, 1:] = np.array(self.table.rule.slots, np.float32)[: block.shape[1] - 1, None]

    def load(self, unit: int, block: Array) -> None:
        self._blocks[self.units.index(unit)] = block[:, : self._blocks.shape[2]]

    def load_changes(self, unit: int, rows: Array, values: Array) -> None:
        self._blocks[self.units.index(unit), rows] = values

    def unsaved(self) -> dict[int, Array]:
        """By unit, a mask of its rows that no segment has yet. Clear it once one does.

        A save may be given up before it is read. Its rows then stay in the masks, for the next.
        """
        self._unsaved |= self._written
        self._written[:] = False
        return dict(zip(self.units, self._unsaved.reshape(-1, self._depth), strict=True))

    def weights(self, ids: Array) -> Array:
        return np.asarray(self._values[self._places(ids), 0])

    def read(self, ids: Array) -> Array:
        return self._values.take(self._places(ids), 0)

    def write(self, ids: Array, values: Array) -> None:
        places = self._places(ids)
        self._written[places] = True
        with self._lock:
            if self._changed is not None:
                first_written = places[~self._changed[places]]
                if len(first_written):
                    self._changed[first_written] = True
                    self._before.append((first_written, self._values[first_written]))
            self._values[places] = values

    def squares(self, ids: Array, gradient: Array) -> Array:
        """The sum of a gradient's squares in each unit."""
        by_row = np.square(gradient, dtype=float).sum(1)
        return np.bincount(self._places(ids) // self._depth, by_row, len(self.units))

    def snapshot(self, on: bool = True) -> None:
        """Start or end copy-on-write. A whole copy of the table would take too much memory."""
        with self._lock:
            self._changed = np.zeros(len(self._values), bool) if on else None
            self._before = []

    def block(self, unit: int) -> Array:
        """A unit's rows as they were at the snapshot."""
        index = self.units.index(unit)
        with self._lock:
            block = self._blocks[index].copy()
            before = list(self._before)
        for places, values in before:
            in_unit = places // self._depth == index
            block[places[in_unit] % self._depth] = values[in_unit]
        return np.asarray(block)

    def rows_at_snapshot(self, unit: int, is_wanted: Array) -> Array:
        """Like `block(unit)[is_wanted]`, but it reads no other rows."""
        index, rows = self.units.index(unit), np.flatnonzero(is_wanted)
        with self._lock:
            found = self._blocks[index].take(rows, 0)
            before = list(self._before)
        for places, values in before:
            in_unit = np.flatnonzero(places // self._depth == index)
            written = in_unit[is_wanted[places[in_unit] % self._depth]]
            found[rows.searchsorted(places[written] % self._depth)] = values[written]
        return np.asarray(found)

    def _places(self, ids: Array) -> Array:
        depth, unit = np.divmod(ids, self.units.stop)
        return np.asarray(unit // self.units.step * self._depth + depth)
