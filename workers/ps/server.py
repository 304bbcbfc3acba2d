"""The parameter server: an actor that keeps some rows of every table, with no TensorFlow.

In sync mode, workers stage a step's gradients before its collective, and the next step's first pull
applies them. The only worker that got that far may then die. The others then pull for the step
before, and the server undoes the update. In async mode a gradient is applied as it arrives.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestrator.errors import GroupBroken, JobError, RunFailed
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Setup, TaskInfo
from workers.data.order import Stream
from workers.failures import reports_errors
from workers.ps.catalog import Catalog, decode_changes, decode_segment
from workers.ps.partition import Sparse, TablePartition, merged
from workers.ps.saving import StoredUnit, segments_of
from workers.ps.sequencer import UpdateSequencer
from workers.services import memory_problem
from workers.stateful_actor import BaseStatefulActor, Segment, with_checksum

Gradients = dict[int, Sparse]  # by table
Chunk = tuple[int, int]  # a part of the rows that `init_from` has: its table, and its index
# For each table: the learning rate, the update's number, and the gradient's factor (NaN: skip it).
Terms = Array


class ParameterServer(BaseStatefulActor):
    @reports_errors
    def prepare(self, setup: Setup) -> TaskInfo:
        assert setup.spec.ps
        self._setup = setup
        self._ps = setup.spec.ps
        self._generation = 0
        self.clear()
        return TaskInfo()

    # For the driver; see `StatefulActor`

    def clear(self) -> None:
        self._partitions: list[TablePartition] = []
        self._staged: dict[int, Gradients] = {}  # by shard of the batch
        self._undo: Gradients | None = None
        self._sequencer: UpdateSequencer | None = None
        self._applied: dict[int, Gradients] = {}  # what was staged for the step before
        self._catalog = Catalog(())
        self._chunks: set[Chunk] | None = None  # those loaded so far; None after a restore
        self._stored: dict[int, StoredUnit] = {}  # by unit: what the last checkpoint has of it
        self._saving = iter([])  # an unfinished save would keep the old rows in memory

    @reports_errors
    def take(self, unit: int, segment: bytes) -> None:
        _, checksum, _ = with_checksum(unit, segment)
        if unit in self._stored:
            for rows, changes in zip(self._partitions, decode_changes(segment), strict=True):
                rows.load_changes(unit, *changes)
            self._stored[unit].add_changes(checksum, len(segment))
            return
        self._stored[unit] = StoredUnit([checksum], len(segment))
        catalog, blocks = decode_segment(segment)
        if self._setup.purpose != "train":
            catalog = catalog.embeddings
        partitions = self._partitions or self._allocate(catalog, unit % self._ps.shards)
        for rows, block in zip(partitions, blocks, strict=False):
            rows.load(unit, block)

    def _snapshot(self) -> Iterator[Segment]:
        self._stored = {}
        return self._snapshot_of_changes()

    def _snapshot_of_changes(self) -> Iterator[Segment]:
        for rows in self._partitions:
            rows.snapshot()
        unsaved = [rows.unsaved() for rows in self._partitions]
        return segments_of(self._catalog, self._partitions, unsaved, self._stored)

    # For workers. A call from a group that has since been replaced changes nothing.

    @reports_errors
    def join(
        self, generation: int, index: int, catalog: Catalog, step: int, given: Gradients
    ) -> int:
        """Return this server's step. `given` has the initial values of the dense tables."""
        self._check_generation(generation, joining=generation > self._generation)
        if catalog.tables and not self._partitions:
            if step:
                raise RunFailed(f"the checkpoint at step {step} has no tables.")
            self._initialize(catalog, index, given)
        elif catalog != self._catalog:
            raise JobError("the model's tables or optimizer are not the checkpoint's.", "model")
        if self._sequencer is None:  # this is the first join since a start or a restore
            self.step = step
            train = self._setup.spec.train
            max_staleness = self._ps.max_staleness
            if max_staleness is None:
                max_staleness = max(8, 4 * (train.shards or 1))
            self._sequencer = UpdateSequencer(step, max_staleness, train.log_every)
        if self._ps.mode == "async":  # a lost worker's update may have reached only some servers
            self.step = max(self.step, step) if index else self._sequencer.step
        self._sequencer.reopen()
        return self.step

    @reports_errors
    def pull(self, generation: int, ids: list[Array], *when: Any) -> tuple[int, list[Array]]:
        """Return this server's step, and the rows' weights.

        In sync mode, `when` is the step that the worker is at, and the terms of its last update.
        """
        self._check_generation(generation)
        if when:
            self._move_to(*when)
        weights = [rows.weights(each) for rows, each in zip(self._partitions, ids, strict=True)]
        return self.step, weights

    @reports_errors
    def chunks_taken(self, generation: int, chunks: set[Chunk]) -> set[Chunk]:
        self._check_generation(generation)
        return chunks if self._chunks is None else chunks & self._chunks

    @reports_errors
    def load_chunk(self, generation: int, chunk: Chunk, ids: Array, weights: Array) -> None:
        """A second copy is ignored, since another worker may have begun to train."""
        self._check_generation(generation)
        if self._chunks is not None and chunk not in self._chunks:
            self._set_weights(chunk[0], ids, weights)
            self._chunks.add(chunk)

    @reports_errors
    def stage(self, generation: int, shards: dict[int, Gradients]) -> None:
        self._check_generation(generation)
        self._staged |= shards

    @reports_errors
    def squares(self, generation: int, step: int) -> Array:
        """The sum of squares of that step's gradient, as [tables, units], even once applied."""
        self._check_generation(generation)
        if step == self.step:
            self._squares = np.zeros((len(self._partitions), self._catalog.units))
            for index, gradient in self._total().items():
                rows = self._partitions[index]
                self._squares[index, rows.units] = rows.squares(*gradient)
        return self._squares

    @reports_errors
    def push(self, generation: int, gradients: Gradients, terms: Terms) -> None:
        self._check_generation(generation)
        self._apply(gradients, terms)

    @reports_errors
    def sequencer(self, generation: int, method: str, *arguments: Any) -> Any:
        self._check_generation(generation)
        return getattr(self._sequencer, method)(*arguments)

    def _check_generation(self, generation: int, joining: bool = False) -> None:
        if generation != self._generation and not joining:
            raise GroupBroken("the group has changed")
        self._generation = generation

    def _move_to(self, step: int, terms: Terms) -> None:
        """Apply the staged gradients, or undo the last update, to be at that step."""
        if step == self.step:
            return
        if step == self.step + 1:
            self._apply(self._total(), terms)
            self._applied, self._staged = self._staged, {}
        else:
            assert step == self.step - 1 and self._undo is not None, (step, self.step)
            for index, (ids, state) in self._undo.items():
                self._partitions[index].write(ids, state)
            self.step = step
            self._undo = None
            self._staged = self._applied

    def _total(self) -> Gradients:
        """Sum the staged gradients in the order of their shards, whichever workers sent them."""
        parts: dict[int, list[Sparse]] = {}
        for shard in sorted(self._staged):
            for index, gradient in self._staged[shard].items():
                parts.setdefault(index, []).append(gradient)
        return {index: _summed(gradients) for index, gradients in parts.items()}

    def _apply(self, gradients: Gradients, terms: Terms) -> None:
        self.step += 1
        self._undo = {}
        for index, (ids, gradient) in gradients.items():
            rows = self._partitions[index]
            lr, count, factor = terms[index].tolist()
            if not np.isnan(factor):
                state = rows.read(ids)
                self._undo[index] = ids, state
                rows.write(ids, rows.table.rule.apply(state, gradient * factor, lr, int(count)))

    def _initialize(self, catalog: Catalog, index: int, given: Gradients) -> None:
        for number, rows in enumerate(self._allocate(catalog, index)):
            for unit in rows.units:
                key = [self._setup.spec.seed, Stream.TABLES, number, unit, rows.table.start.seed]
                rows.initialize(unit, np.random.default_rng(key))
        for number, (ids, weights) in given.items():
            self._set_weights(number, ids, weights)
        self._chunks = set()

    def _set_weights(self, table: int, ids: Array, weights: Array) -> None:
        state = self._partitions[table].read(ids)
        state[:, 0] = weights
        self._partitions[table].write(ids, state)

    def _allocate(self, catalog: Catalog, index: int) -> list[TablePartition]:
        servers = self._ps.shards
        with_slots = self._setup.purpose == "train"
        if problem := memory_problem(self.node(), catalog.bytes_on(index, servers, with_slots)):
            raise catalog.too_large(problem)
        units = range(index, catalog.units, servers)
        self._catalog = catalog
        self._partitions = [TablePartition(table, units, with_slots) for table in catalog.tables]
        return self._partitions


def _summed(gradients: list[Sparse]) -> Sparse:
    if len(gradients) == 1:  # the worker has merged it already
        return gradients[0]
    ids, rows = zip(*gradients, strict=True)
    return merged(np.concatenate(ids), np.concatenate(rows))
