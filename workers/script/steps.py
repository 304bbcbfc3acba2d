"""Taking a `fit`'s steps on the workers, so that to the script they seem to happen one by one.

The workers run some steps ahead, so a callback that only reads its logs never holds them up. If a
callback uses the variables while they are ahead, they go back to the journal's snapshot, and take
the steps up to that callback again. Every step gives the same bits each time.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.runs.fits import FitRun
from workers.script.batches import ReadAhead, WholeBatch, size_of
from workers.script.journal import Journal
from workers.script.lookahead import Lookahead
from workers.script.shipping import Shipper
from workers.script.variables import LazyVariables
from workers.shipped.messages import Load, Order, Read, Shard, Step, Values

# A new snapshot bounds the memory that the journal's batches take, and the work that a fault costs.
_JOURNAL_BYTES = 128 << 20
_MOST_JOURNAL_BYTES = 2 << 30
_BYTES_PER_STATE_BYTE = 8  # so that snapshots of a large model add little to the traffic
_SNAPSHOT_SECONDS = 2.0
_SECONDS_PER_SNAPSHOT_SECOND = 50  # so that snapshots take at most 2% of the time


class RemoteSteps:
    def __init__(
        self, run: FitRun, journal: Journal, shipper: Shipper, batches: ReadAhead, usual_rows: int
    ) -> None:
        self.variables = LazyVariables(shipper.variables, self._fetch)
        self.is_draining = False  # while this is set, no step is sent before it is needed
        self._run = run
        self._journal = journal
        self._shipper = shipper
        self._batches = batches
        self._usual_rows = usual_rows
        self._lookahead: Lookahead | None = None  # until the first step
        self._in_flight: deque[tuple[int, Step]] = deque()  # for the first of the coming batches
        self._taken: list[Step] = []  # since the snapshot
        self._edits: Values = {}  # for the next step
        self._has_fetched = False  # since the last step
        self._journal_bytes = 0
        self._snapshot_due = time.monotonic() + _SNAPSHOT_SECONDS
        state_bytes = sum(
            each.shape.num_elements() * each.dtype.size
            for each in (shipper.variables[index] for index in shipper.written)
        )
        bound = np.clip(_BYTES_PER_STATE_BYTE * state_bytes, _JOURNAL_BYTES, _MOST_JOURNAL_BYTES)
        self._most_journal_bytes = int(bound)

    @property
    def is_ahead(self) -> bool:
        return bool(self._in_flight)

    def take(self, iterator: Iterator[Any]) -> Array | None:
        """Take the next step, and return its metric sums. With no batch left, return None."""
        batches = self._batches
        if not batches.coming and not batches.read(iterator):
            return None
        lookahead = self._lookahead or self._begin()
        edits = self.variables.take_edits()
        if edits or self._has_fetched:
            lookahead.note_use(self._run.step)
        wants_snapshot = (
            time.monotonic() > self._snapshot_due or self._journal_bytes > self._most_journal_bytes
        )
        if (edits and self.is_ahead) or (wants_snapshot and self._taken and not self.is_ahead):
            self._take_snapshot()
            wants_snapshot = False
        self._edits = edits
        self._has_fetched = False

        depth = 1 if wants_snapshot or self.is_draining else lookahead.depth(self._run.step)
        if period := self._run.spec.checkpoint.every:
            depth = min(depth, period - self._run.step % period)
        self._send(depth)
        while batches.read(iterator):
            self._send(depth)
        position, order = self._in_flight.popleft()
        sums: Array = self._answer(position)

        self._taken.append(order)
        self._journal_bytes += batches.take().nbytes + sum(map(size_of, order.edits.values()))
        self.variables.stale = self._shipper.written
        lookahead.note_step(time.monotonic())
        return sums

    def _begin(self) -> Lookahead:
        shipper = self._shipper
        self.variables.take_edits()
        snapshot = {
            index: np.asarray(variable.numpy())
            for index, variable in enumerate(shipper.variables)
            if index not in shipper.scratch
        }
        first = self._order(self._batches.coming[0], 0)
        warmup_step = Step(0, first.rows, first.shards[:1])
        self._journal.open(shipper.step, shipper.shard_graphs, snapshot, warmup_step)
        self._run.start(self._journal.serve)
        self._lookahead = Lookahead(self._run.step)
        return self._lookahead

    def _send(self, depth: int) -> None:
        """Top up the steps in flight. They go in bursts, which costs the script's process less."""
        depth = min(depth, len(self._batches.coming))
        if len(self._in_flight) > depth // 2:
            return
        coming = islice(enumerate(self._batches.coming), len(self._in_flight), depth)
        orders = [self._order(batch, ahead) for ahead, batch in coming]
        self._in_flight += zip(self._journal.append([*orders]), orders, strict=True)

    def _order(self, batch: WholeBatch, ahead: int) -> Step:
        shards = []
        start = 0
        for arrays in batch.split(self._run.shards, self._usual_rows):
            rows = len(arrays[0]) if arrays else 0
            graphs = self._shipper.graphs_for(arrays, batch.rows) if arrays else ()
            shards.append(Shard(arrays, rows, graphs, start))
            start += rows
        # Each fit of a script draws numbers of its own.
        number = ((self._run.number - 1) << 32) + self._run.step + ahead
        return Step(number, batch.rows, shards, {} if ahead else self._edits)

    def _fetch(self, indices: set[int]) -> Values:
        self._has_fetched = True
        if self.is_ahead or any(self._shipper.variables[index].shape.rank for index in indices):
            return self._take_snapshot()
        (position,) = self._journal.append([Read(tuple(indices))])
        values: Values = self._answer(position)
        return values

    def _take_snapshot(self) -> Values:
        """Fetch what the steps so far have written, and have the journal begin anew with it."""
        journal = self._journal
        must_rewind = self.is_ahead
        orders: list[Order] = [Load(journal.snapshot), *self._taken] if must_rewind else []
        self._in_flight.clear()
        began = time.monotonic()
        values: Values = {}
        if self._shipper.written:
            orders.append(Read(tuple(sorted(self._shipper.written))))
        positions = journal.append(orders)
        if self._shipper.written:
            values = self._answer(positions[-1])
            edits = {index: v for step in self._taken for index, v in step.edits.items()}
            journal.begin_at(positions.stop, journal.snapshot | edits | values)
            self._taken = []
        self._journal_bytes = 0
        cost = 0 if must_rewind else time.monotonic() - began
        period = max(_SNAPSHOT_SECONDS, _SECONDS_PER_SNAPSHOT_SECOND * cost)
        self._snapshot_due = time.monotonic() + period
        return values

    def _answer(self, position: int) -> Any:
        self._run.is_training = True
        try:
            return self._journal.answer(position, self._run.check)
        finally:
            self._run.is_training = False
