"""Audits: a second worker computes each shard of a step again, and must get the same bits.

In an audited step, every worker hands its batches to the next one, and all compute at once. That
takes no longer than waiting for one shard would, and it works for shards that exchange values. If
any result differs, they all move on by one more place, and the third result decides.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import EVENLY, Dispute, Sharing
from workers.backend.memory import bytes_of, on_host
from workers.comm.all_reduce import Collectives
from workers.comm.communicator import Communicator, GroupCommunicator, Partial
from workers.comm.rotated import RotatedGroup
from workers.protocols import Stage, StepResult, Updater, digest


class AuditFailed(Exception):
    """Every worker of the group raises it, with the same dispute."""

    def __init__(self, dispute: Dispute) -> None:
        self.dispute = dispute


class AuditedUpdate:
    """It audits a share of the turns, and leaves the update itself to another updater.

    It also audits a group's first turn, and the last turn before the workers stop. So a new worker
    is tested at once, and a checkpoint directly follows an audit.
    """

    def __init__(
        self, updater: Updater, workers: Collectives, shards: int, turn_steps: int
    ) -> None:
        self.is_owed = True  # the next turn is audited, whether or not it is in the sample
        self.last_passed_step = 0  # since `plan`
        self.passed_count = 0  # how many turns have passed since `plan`
        self._updater = updater
        self._workers = workers
        self._shards = shards
        self._turn_steps = turn_steps
        self._sharing = EVENLY
        self._until = 0
        self._step = 0
        self._group: Communicator
        self._witness: _Witness | None = None  # only in an audited turn

    def plan(self, until: int, sharing: Sharing) -> None:
        self.last_passed_step = 0
        self.passed_count = 0
        self._until = until
        self._sharing = sharing

    def begin(self, step: int, group: Communicator) -> Communicator:
        self._step = step
        self._group = self._updater.begin(step, group)
        self._witness = _Witness(self._group) if self._is_on and self._is_due(step) else None
        return self._witness or self._group

    def reduce(
        self, stage: Stage, partials: Iterable[Partial], communicator: Communicator, interrupt: bool
    ) -> Partial:
        witness = self._witness
        if stage.is_summed or not witness:
            return self._updater.reduce(stage, partials, self._group, interrupt)
        total = self._updater.reduce(stage, witness.watching(partials), self._group, interrupt)
        self._audit(stage, witness.take_trace())
        return total

    def apply(self, stage: Stage, total: Partial) -> None:
        self._updater.apply(stage, total)

    def finish(self, result: StepResult) -> StepResult:
        if self._witness:
            self.last_passed_step = self._step + result.steps
            self.passed_count += 1
            self.is_owed = False
        elif self._is_on and result.interrupted:  # the same worker will ask again
            self.is_owed = True
            result = replace(result, interrupted=False)
        return self._updater.finish(result)

    @property
    def _is_on(self) -> bool:
        return self._sharing.audit > 0 and self._group.size > 1

    def _is_due(self, step: int) -> bool:
        """The sample is evenly spaced, which bounds how long a bad worker can go unnoticed."""
        turn, share = step // self._turn_steps, self._sharing.audit
        is_sampled = math.floor((turn + 1) * share) > math.floor(turn * share)
        return is_sampled or self.is_owed or step + self._turn_steps >= self._until

    def _audit(self, stage: Stage, own_trace: Array) -> None:
        traces = [self._group.all_gather_rows(own_trace[None]), self._recompute(stage, 1)]
        if np.array_equal(traces[0], traces[1]):
            return
        if self._group.size > 2:
            traces.append(self._recompute(stage, 2))
        raise AuditFailed(judge(self._step + stage.step_offset + 1, np.array(traces)))

    def _recompute(self, stage: Stage, distance: int) -> Array:
        """By rank, the trace of that worker's shards, computed `distance` ranks further on."""
        rotated = RotatedGroup(self._workers, distance)
        group = GroupCommunicator(self._shards, rotated, counts=self._sharing.counts)
        inputs = rotated.hand_over(stage.inputs)
        witness = _Witness(group)
        deque(witness.watching(stage.compute(inputs, witness)), maxlen=0)
        return group.all_gather_rows(witness.take_trace()[None])


def judge(step: int, traces: Array) -> Dispute:
    """Find who is at fault, from traces that differ. They are [distance, rank, digest].

    Only the first digest that differs counts, since what a bad worker sends to its peers spoils
    all that they compute from it.
    """
    workers = traces.shape[1]
    first = (traces != traces[0]).any(axis=(0, 1)).argmax()
    outvoted, undecided = set(), set()
    for rank, results in enumerate(traces[:, :, first].T.tolist()):
        alone = [distance for distance, each in enumerate(results) if results.count(each) == 1]
        ranks = {(rank + distance) % workers for distance in alone}
        if len(alone) == len(results):
            undecided |= ranks
        else:
            outvoted |= ranks
    return Dispute(step, tuple(sorted(outvoted)), tuple(sorted(undecided - outvoted)))


class _Witness:
    """A communicator that keeps a trace of what a worker computes in a stage.

    The trace has a digest of what the worker brings to each collective, and then one of all its
    shards' results. It has the same length on every worker.
    """

    spans_hosts = False  # so the results come whole, and not in parts that can be read only once

    def __init__(self, group: Communicator) -> None:
        self.rank = group.rank
        self.size = group.size
        self.held = group.held
        self._group = group
        self._sent: list[int] = []
        self._results: list[int] = []

    def watching(self, partials: Iterable[Partial]) -> Iterator[Partial]:
        for partial in partials:
            self._results.append(_digest(map(on_host, [partial.dense, *partial.sparse])))
            yield partial

    def take_trace(self) -> Array:
        trace = np.array([*self._sent, _digest([np.array(self._results, np.int64)])], np.int64)
        self._sent = []
        self._results = []
        return trace

    def reduce(self, partials: Iterable[Partial], interrupt: bool = False) -> Partial:
        raise AssertionError("only an updater sums the results of a stage")

    def sum_small(self, parts: Sequence[Array]) -> Array:
        self._sent.append(_digest(parts))
        return self._group.sum_small(parts)

    def all_gather_rows(self, rows: Array) -> Array:
        self._sent.append(_digest([rows]))
        return self._group.all_gather_rows(rows)

    def all_gather(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        self._sent.append(_digest(map(np.asarray, arrays.values())))
        return self._group.all_gather(arrays)

    def broadcast(self, data: bytes | None, root: int) -> bytes:
        self._sent.append(_digest([np.frombuffer(data or b"", np.uint8)]))
        return self._group.broadcast(data, root)


def _digest(arrays: Iterable[Array]) -> int:
    """The first 8 bytes of their SHA-256, as a number that an int64 holds."""
    return int.from_bytes(bytes.fromhex(digest(map(bytes_of, arrays)))[:8], signed=True)
