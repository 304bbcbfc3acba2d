"""A mean over all of a round's rows, which the learners compute shard by shard, as one stage."""

from __future__ import annotations

from collections.abc import Callable, Generator

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.graphs import Graph, Tensors
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator, Partial
from workers.protocols import Arrays, Stage
from workers.rl.agents import rows_of
from workers.rl.flat_network import Network


class RoundMeans:
    def __init__(
        self, function: Callable[..., tf.Tensor], example: Arrays, network: Network, vectors: int
    ) -> None:
        """`function` gives a shard's part, from its rows and `vectors` of the network's size."""

        def of_shard(*tensors: tf.Tensor) -> Tensors:
            rows = rows_of(dict(zip(example, tensors[vectors:], strict=True)))
            return [tf.convert_to_tensor(function(rows, *tensors[:vectors]))]

        self._names = list(example)
        columns = [tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in example.values()]
        self._graph = Graph(of_shard, [tf.TensorSpec([network.size])] * vectors + columns)

    def over(
        self, shards: list[Arrays], *vectors: Array, may_fail: bool = False
    ) -> Generator[Stage, None, Array]:
        """Yield the stage that sums over all learners' shards, and then return its total.

        A total that is not finite fails the run, unless it `may_fail`.
        """
        given = [vector.astype(np.float32) for vector in vectors]
        totals: list[Array] = []

        def compute(shards: list[Arrays], _: Communicator) -> list[Partial]:
            columns = ([shard[name] for name in self._names] for shard in shards)
            return [Partial(on_host(self._graph(*given, *each)[0])) for each in columns]

        def checked(total: Partial) -> Array:
            return np.zeros(0) if may_fail else np.array([total.dense.sum(dtype=float)])

        yield Stage(
            shards, compute, checked, lambda total: totals.append(total.dense.astype(float))
        )
        return totals[0]
