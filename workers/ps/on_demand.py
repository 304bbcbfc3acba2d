"""Pulling a table's rows from inside a graph, as it reaches each lookup.

`lookups.py` finds all of a shard's ids first, which costs less. But the experts that a layer
chooses depend on what the experts before it have computed.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.graphs import Tensors
from workers.comm.communicator import ALONE, Communicator
from workers.data.feed import Batch
from workers.programs.sharded import Extras, ShardMapper
from workers.ps.tables import Tables


class OnDemand:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._lock = threading.Lock()  # a worker's shards run side by side
        self._error: Exception | None = None
        for index, layer in enumerate(tables.layers):
            layer.pull_with(partial(self._rows, index))

    def with_own_errors(self, shards: ShardMapper) -> ShardMapper:
        """The same shards, run inside `raising`."""
        return _ShardsWithOwnErrors(shards, self)

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Raise what a pull raised, such as `GroupBroken`, in place of TensorFlow's copy of it."""
        self._error = None
        try:
            yield
        except tf.errors.OpError:
            if self._error is None:
                raise
            raise self._error from None

    def _rows(self, table: int, ids: tf.Tensor) -> tf.Tensor:
        return tf.numpy_function(partial(self._pull, table), [ids], tf.float32)

    def _pull(self, table: int, ids: Array) -> Array:
        with self._lock:
            if self._error:
                raise self._error
            try:
                return self._tables.rows(table, ids)
            except Exception as error:
                self._error = error
                raise


@dataclass(frozen=True)
class _ShardsWithOwnErrors:
    shards: ShardMapper
    on_demand: OnDemand

    def map(
        self, batches: Sequence[Batch], extras: Extras, group: Communicator = ALONE
    ) -> Iterator[Tensors | None]:
        with self.on_demand.raising():
            yield from self.shards.map(batches, extras, group)

    def caveats(self) -> list[str]:
        return self.shards.caveats()
