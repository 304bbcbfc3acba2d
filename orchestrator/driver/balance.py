"""How many shards each worker should hold, given how slow each one is. Nothing here acts."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

_NOISE = 1.2  # a worker within this factor of the median counts as being at the median


@dataclass(frozen=True)
class Balance:
    shards: int
    side_by_side: int  # how many shards a worker computes in the time of one

    def even(self, workers: int) -> list[int]:
        """The counts that workers use unless they are told others."""
        ends = [self.shards * rank // workers for rank in range(workers + 1)]
        return [ends[rank + 1] - ends[rank] for rank in range(workers)]

    def load(self, count: int) -> int:
        """The time that a worker takes for that many shards, in arbitrary units."""
        return max(count, self.side_by_side)

    def time_of(self, counts: Sequence[int], slowness: Sequence[float]) -> float:
        """A step takes as long as its slowest worker."""
        return max(self.load(count) * slow for count, slow in zip(counts, slowness, strict=True))

    def best(self, slowness: Sequence[float]) -> list[int]:
        """Each worker keeps one shard, and each further one goes where it is finished first."""
        counts = [1] * len(slowness)
        queue = [(self.load(2) * slow, 1, rank) for rank, slow in enumerate(slowness)]
        heapq.heapify(queue)
        for _ in range(self.shards - len(counts)):
            _, _, rank = heapq.heappop(queue)
            counts[rank] += 1
            heapq.heappush(
                queue, (self.load(counts[rank] + 1) * slowness[rank], counts[rank], rank)
            )
        even = self.even(len(counts))
        return counts if self.time_of(counts, slowness) < self.time_of(even, slowness) else even


def slowness_of(costs: Sequence[float]) -> list[float]:
    """Each cost, as a multiple of the median."""
    usual = median_low(costs)
    ratios = [cost / usual if usual > 0 else 1.0 for cost in costs]
    return [1.0 if 1 / _NOISE < ratio < _NOISE else ratio for ratio in ratios]
