"""A parameter server's segments for one checkpoint: each unit whole, or only its changed rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.errors import RunFailed
from orchestrator.formats.arrays import Array
from workers.ps.catalog import Catalog, encode_changes
from workers.ps.partition import TablePartition
from workers.stateful_actor import Segment, with_checksum

_MOST_SEGMENTS = 64  # of one unit


@dataclass
class StoredUnit:
    """A unit's whole segment, and the segments of changes that follow it."""

    checksums: list[str]
    # Once the changes are as large as the unit, it is written whole again. So a restore reads at
    # most twice the tables' size.
    room: int

    def add_changes(self, checksum: str, size: int) -> None:
        self.checksums.append(checksum)
        self.room -= size

    def has_room_for(self, size: int) -> bool:
        return size < self.room and len(self.checksums) < _MOST_SEGMENTS


def segments_of(
    catalog: Catalog,
    partitions: list[TablePartition],
    unsaved: list[dict[int, Array]],
    stored: dict[int, StoredUnit],
) -> Iterator[Segment]:
    """The rows as they were at each partition's snapshot.

    `unsaved` has, for each table and unit, a mask of the rows that `stored` lacks. Both are brought
    up to date, one unit at a time.
    """
    for unit in partitions[0].units if partitions else []:
        changed = [(each, masks[unit]) for each, masks in zip(partitions, unsaved, strict=True)]
        size = sum(mask.sum() * each.table.nbytes // each.table.rows for each, mask in changed)
        if unit in stored and stored[unit].has_room_for(size):
            yield from ((unit, checksum, None) for checksum in stored[unit].checksums)
            if size:
                segment = encode_changes([_changes(each, unit, mask) for each, mask in changed])
                new = with_checksum(unit, segment)
                yield new
                stored[unit].add_changes(new[1], len(segment))
        else:
            segment = catalog.segment([_checked(each, each.block(unit)) for each in partitions])
            new = with_checksum(unit, segment)
            yield new
            stored[unit] = StoredUnit([new[1]], len(segment))
        for _, mask in changed:
            mask[:] = False
    for partition in partitions:
        partition.snapshot(on=False)


def _changes(partition: TablePartition, unit: int, is_changed: Array) -> tuple[Array, Array]:
    values = partition.rows_at_snapshot(unit, is_changed)
    return np.flatnonzero(is_changed), _checked(partition, values)


def _checked(partition: TablePartition, values: Array) -> Array:
    if not np.isfinite(values).all():
        raise RunFailed(
            f"the table {partition.table.name} became NaN or infinite. Lower the learning rate, or "
            "clip the gradients. Earlier checkpoints are kept."
        )
    return values
