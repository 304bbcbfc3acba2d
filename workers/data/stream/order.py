"""The order of a stream's rows. Each shard draws from its own sequence of row groups.

So a worker needs only the row groups of the shards that it holds. The sequences come from the seed
and the index, so they don't depend on the workers, and any step can be found without reading.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from orchestrator.formats.row_groups.reader import REQUEST_BYTES
from workers.data.order import Stream, dealt, generator

WINDOW_BYTES = 128 << 20  # of all the shards together
LEAST_WINDOW_BYTES = 32 << 20  # of one shard, however many there are
UNSHUFFLED_WINDOW_BYTES = 8 << 20
_SLACK = 2  # how many times its usual size a window may reach, if row groups differ in size


@dataclass(frozen=True)
class Portion:
    """Some of a row group's rows. If it is shared, they are counted in a random order."""

    group: int
    rows: range


@dataclass
class Lane:
    """The rows of one shard in one epoch, in windows that are each shuffled whole."""

    windows: list[list[Portion]] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # how many rows there are, up to each one's end
    _last_bytes: float = 0  # of the last window
    _last_round: int = -1

    @property
    def rows(self) -> int:
        return self.ends[-1] if self.ends else 0

    def add(self, portion: Portion, size: float, round_: int, most_bytes: float) -> None:
        if round_ != self._last_round or self._last_bytes + size > most_bytes:
            self.windows.append([])
            self.ends.append(self.rows)
            self._last_bytes = 0
            self._last_round = round_
        self.windows[-1].append(portion)
        self.ends[-1] += len(portion.rows)
        self._last_bytes += size

    def locate(self, positions: range) -> Iterator[tuple[int, slice]]:
        """The windows that hold those positions, and the positions within each."""
        for window in range(bisect_right(self.ends, positions.start), len(self.ends)):
            start = self.ends[window - 1] if window else 0
            if start >= positions.stop:
                return
            yield window, slice(max(positions.start - start, 0), positions.stop - start)


def in_file_order(counts: Sequence[int], sizes: Sequence[int]) -> Lane:
    lane = Lane()
    for group in np.flatnonzero(counts).tolist():
        size = max(sizes[group], REQUEST_BYTES)
        lane.add(Portion(group, range(counts[group])), size, 0, UNSHUFFLED_WINDOW_BYTES)
    return lane


def shuffled(
    counts: Sequence[int], sizes: Sequence[int], quotas: Sequence[int], seed: int, epoch: int
) -> list[Lane]:
    """A lane for each shard, with its quota of the rows.

    The row groups are dealt in rounds, each of which fills a window of every shard, and spans all
    the data. Each goes to the shard that is furthest behind. One is only shared if it overfills a
    shard, so an epoch shares fewer row groups than there are shards.
    """
    groups = np.flatnonzero(counts)
    most_bytes = _SLACK * _window_bytes(len(quotas))
    random = generator(seed, Stream.ROW_GROUPS, epoch)
    lanes = [Lane() for _ in quotas]
    behind = [(0.0, shard) for shard, quota in enumerate(quotas) if quota]  # a heap, by progress
    for round_, hand in enumerate(dealt(len(groups), rounds(counts, sizes, len(quotas)), random)):
        for group in random.permutation(groups[hand]).tolist():
            left = range(counts[group])
            while left:
                _, shard = heapq.heappop(behind)
                lane = lanes[shard]
                taken = left[: quotas[shard] - lane.rows]
                size = max(sizes[group], REQUEST_BYTES) * len(taken) / counts[group]
                lane.add(Portion(group, taken), size, round_, most_bytes)
                left = left[len(taken) :]
                if lane.rows < quotas[shard]:
                    heapq.heappush(behind, (lane.rows / quotas[shard], shard))
    return lanes


def rounds(counts: Sequence[int], sizes: Sequence[int], shards: int) -> int:
    """How many windows each shard goes through in an epoch."""
    used = np.maximum(sizes, REQUEST_BYTES)[np.flatnonzero(counts)]
    groups_per_window = max(1, _window_bytes(shards) * len(used) // int(used.sum()))
    return -(-len(used) // (shards * groups_per_window))


def _window_bytes(shards: int) -> int:
    return max(WINDOW_BYTES // shards, LEAST_WINDOW_BYTES)
