"""Running a shard's graph in two passes: one to learn its ids, and one with their rows.

Ids may be computed in the model, by slicing or hashing. So the first pass is the same function,
which TensorFlow prunes to what the ids need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend.graphs import Tensors
from workers.backend.memory import on_host
from workers.comm.communicator import ALONE, Communicator
from workers.data.feed import Batch
from workers.programs.sharded import Extras, ShardMapper
from workers.ps.remote_embedding import Lookups, RemoteEmbedding, refusal

Pull = Callable[[list[Array]], list[Array]]  # from each table's distinct ids, to their rows


class TwoPasses:
    def __init__(
        self,
        function: Callable[..., Tensors],
        traced: Callable[[Callable[..., Tensors]], ShardMapper],
        layers: list[RemoteEmbedding],
        pull: Pull,
        blame: Callable[[Batch, int], str],
    ) -> None:
        """`blame` says where in a batch an id came from, for an error message."""
        self._function = function
        self._layers = layers
        self._pull = pull
        self._blame = blame
        self._id_pass = traced(self._ids)
        self._row_pass = traced(self._outputs)
        self._tables: list[int] = []  # the table that each lookup reads, in the order of lookups

    def map(
        self, batches: Sequence[Batch], extras: Extras, group: Communicator = ALONE
    ) -> Iterator[Tensors | None]:
        first_pass = self._id_pass.map(batches, extras, group)
        found = [[on_host(ids) for ids in each or []] for each in first_pass]
        by_table = [[np.zeros(0, np.int64)] for _ in self._layers]
        for batch, lookups in zip(batches, found, strict=True):
            for table, ids in zip(self._tables, lookups, strict=False):
                by_table[table].append(self._checked(self._layers[table], ids, batch))
        distinct = [np.unique(np.concatenate(each)) for each in by_table]
        rows = self._pull(distinct)

        def with_rows(batch: Batch, lookups: list[Array]) -> Batch:
            looked_up = [
                rows[table][distinct[table].searchsorted(ids)]
                for table, ids in zip(self._tables, lookups, strict=False)
            ]
            return replace(batch, looked_up=looked_up)

        outputs = self._row_pass.map(list(map(with_rows, batches, found)), extras, group)
        return map(self._confirmed, outputs, found)

    def caveats(self) -> list[str]:
        return self._row_pass.caveats()

    def _ids(self, *inputs: tf.Tensor) -> Tensors:
        with Lookups() as lookups:
            self._function(*inputs)
        if untracked := [layer for layer, _ in lookups.made if layer not in self._layers]:
            raise refusal(
                untracked[0].name, "the model doesn't track its layer. Make it an attribute."
            )
        self._tables = [self._layers.index(layer) for layer, _ in lookups.made]
        return [ids for _, ids in lookups.made] or [tf.zeros(0, tf.int64)]

    def _outputs(self, *inputs: tf.Tensor) -> Tensors:
        count = len(self._tables)
        with Lookups(list(inputs[:count])) as lookups:
            outputs = self._function(*inputs[count:])
        return [*(ids for _, ids in lookups.made), *outputs]

    def _confirmed(self, outputs: Tensors | None, lookups: list[Array]) -> Tensors | None:
        """Check that the second pass looked up the same ids, and return its other outputs."""
        for table, ids, used in zip(self._tables, lookups, outputs or [], strict=False):
            if not np.array_equal(ids, on_host(used)):
                why = "its ids depend on looked-up rows, or on tf.random. Compute them from inputs."
                raise refusal(self._layers[table].name, why)
        return outputs and outputs[len(self._tables) :]

    def _checked(self, layer: RemoteEmbedding, ids: Array, batch: Batch) -> Array:
        if len(wrong := ids[(ids < 0) | (ids >= layer.input_dim)]):
            raise JobError(
                f"the id {wrong[0]}, {self._blame(batch, int(wrong[0]))}, is not a row of the "
                f"table {layer.name!r}, which has 0 to {layer.input_dim - 1:,}. Fix the data, or "
                "raise the layer's input_dim."
            )
        return ids
