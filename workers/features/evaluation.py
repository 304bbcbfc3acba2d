"""A worker's part of one evaluation, which goes on from where a fault broke it off."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import PartialScore
from workers.comm.communicator import Communicator, Partial
from workers.comm.tree import share

_REPORT_PERIOD = 1.0  # seconds. A shorter evaluation sends nothing with the heartbeats.

# Given some batches' indices, it yields for each stretch of them: its length, and its metric sums.
ScoreBatches = Callable[[range], Generator[tuple[int, Iterable[Array]], None, None]]


class Evaluation:
    """A shard adds its batches up in order, so any worker can go on from its partial score, and
    reach the same bits. Only `news` may be called from the control thread."""

    def __init__(
        self,
        ticket: int = 0,
        scored: Mapping[int, PartialScore] | None = None,
        interrupted: Callable[[], bool] = bool,
    ) -> None:
        self.ticket, self.interrupted = ticket, interrupted
        self._scored = dict(scored or {})
        self._reported, self._reported_at = dict(self._scored), time.monotonic()

    def total(
        self,
        communicator: Communicator,
        shards: int,
        batches: int,
        size: int,
        score: ScoreBatches,
        set_index: int = 0,
    ) -> Array | None:
        """The `size` metric sums over all batches, or None if the evaluation was interrupted.

        Each shard scores a fixed run of whole batches, so the number of workers has no effect.
        The partial scores of each evaluation set are numbered after those of the set before.
        """

        def score_shard(shard: int) -> Partial:
            number = set_index * shards + shard
            done, sums = self.resume(number, size)
            with closing(score(share(batches, shard, shards)[done:])) as stretches:
                for count, parts in stretches:
                    if self.interrupted():
                        break
                    for part in parts:
                        sums += part
                    done += count
                    self.record(number, done, sums)
            return Partial(sums)

        partials = [score_shard(shard) for shard in communicator.held]
        total = communicator.reduce(partials, self.interrupted())
        return None if total.interrupted else np.asarray(total.dense)

    def resume(self, shard: int, size: int) -> tuple[int, Array]:
        """How many of the shard's batches have been scored, and their `size` sums."""
        if shard not in self._scored:
            return 0, np.zeros(size)
        return self._scored[shard].batches, np.frombuffer(self._scored[shard].sums).copy()

    def record(self, shard: int, batches: int, sums: Array) -> None:
        self._scored[shard] = PartialScore(batches, sums.tobytes())

    def finished(self, shard: int) -> bytes:
        """For shards that are scored in one piece: what `finish` was given, or nothing."""
        return self._scored[shard].sums if shard in self._scored else b""

    def finish(self, shard: int, result: bytes) -> None:
        self.record(shard, 1, np.frombuffer(result, np.uint8))

    def news(self) -> dict[int, PartialScore]:
        """The partial scores that the driver has not been sent yet."""
        if time.monotonic() - self._reported_at < _REPORT_PERIOD:
            return {}
        before, self._reported = self._reported, dict(self._scored)
        self._reported_at = time.monotonic()
        return {shard: s for shard, s in self._reported.items() if s is not before.get(shard)}
