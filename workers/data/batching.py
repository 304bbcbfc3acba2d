"""Which of an epoch's positions each step takes, and which of those each shard."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from orchestrator.formats.arrays import Array
from workers.comm.tree import share


@dataclass(frozen=True)
class Batching:
    rows: int  # in an epoch
    size: int  # of a batch
    shards: int

    def whole(self, index: int) -> range:
        """The positions of an epoch's batch."""
        return range(self.rows)[index * self.size : (index + 1) * self.size]

    def part(self, index: int, shard: int) -> range:
        """A shard's rows within that batch."""
        length = len(self.whole(index))
        # A short last batch goes to fewer shards, so that batch norm still sees enough rows.
        used = -(-self.shards * length // min(self.size, self.rows))
        return share(length, shard, used) if shard < used else range(0)

    def positions(self, index: int, shard: int) -> range:
        part = self.part(index, shard)
        return self.whole(index)[part.start : part.stop]

    def rows_of(self, shard: int) -> int:
        """How many rows the shard gets in an epoch."""
        last = self._last_index
        return last * len(self.part(0, shard)) + len(self.part(last, shard))

    def shard_at(self, positions: Array) -> Array:
        index, within = np.divmod(positions, self.size)
        in_first, in_last = (self._shard_of_each_row(each) for each in (0, self._last_index))
        is_last = index == self._last_index
        found = in_first[within]
        found[is_last] = in_last[within[is_last]]
        return np.asarray(found)

    @property
    def _last_index(self) -> int:
        return (self.rows - 1) // self.size

    def _shard_of_each_row(self, index: int) -> Array:
        lengths = [len(self.part(index, shard)) for shard in range(self.shards)]
        return np.repeat(np.arange(self.shards), lengths)
