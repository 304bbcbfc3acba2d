"""One graph that takes several whole steps, for a worker that holds every shard.

It calls the very graphs that single steps use, and each is optimized by itself. So it has the bits
of single steps that go through `CalledGraph`. `Looping` checks that before it trusts a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import tf_private
from workers.backend.graphs import Graph, Tensors, spec_of, tensor_view
from workers.backend.memory import on_host
from workers.comm.tree import tree_sum

Call = Callable[..., Tensors]  # adds a call of a traced function to the current graph


class StepLoop:
    def __init__(
        self,
        shards: Sequence[Call],
        update: Call,
        total: tf.TensorSpec,
        metric_count: int,
        example: Sequence[Array],
    ) -> None:
        """The `example` has each input of each shard, stacked along a first axis of steps."""
        self._shards = shards
        self._update = update
        self._total = total
        self._metric_count = metric_count
        signature = [spec_of(each, (None, *each.shape[1:])) for each in example]
        # Each call already waits for the results that it needs. With TensorFlow's automatic order,
        # the shards would also wait for each other, since they take the same variables.
        self._graph = Graph(self._steps, signature, orders_effects=False)

    def __call__(self, stacked: Sequence[Array]) -> Array:
        """Take the steps, and return a row of metric sums for each.

        The loop ends before the update of a step whose total is not finite, and then returns fewer
        rows. The caller takes that step in the ordinary way.
        """
        return self._run(stacked)[0]

    def last_total(self, stacked: Sequence[Array]) -> Array:
        """Take the steps, and return the last one's dense total."""
        return self._run(stacked)[1]

    def _run(self, stacked: Sequence[Array]) -> tuple[Array, Array]:
        inputs = list(map(tensor_view, stacked))
        with tf_private.without_graph_optimizer():
            taken, metrics, last_total = self._graph(*inputs)
        return on_host(metrics)[: int(on_host(taken))].astype(np.float64), on_host(last_total)

    # Traced

    def _steps(self, *stacked: tf.Tensor) -> Tensors:
        count = tf.shape(stacked[0])[0]
        arity = len(stacked) // len(self._shards)
        dtype = self._total.dtype
        metric_count = self._metric_count

        def step(index: tf.Tensor, _: tf.Tensor, metrics: tf.Tensor, *__: Any) -> Tensors:
            inputs = (each[index] for each in stacked)  # unlike a gather, this needs no copy
            outputs = [shard(*islice(inputs, arity)) for shard in self._shards]
            dense, *sparse = zip(*outputs, strict=True)
            total = tf.ensure_shape(_ordered_sum(dense), self._total.shape)
            is_finite = tf.math.is_finite(tf.reduce_sum(total))

            def update() -> tf.Tensor:
                done = self._update(total, *(tf.concat(parts, 0) for parts in sparse))
                with tf.control_dependencies(done):
                    return index + 1

            metrics = tf.tensor_scatter_nd_update(metrics, [[index]], [total[:metric_count]])
            return [tf.cond(is_finite, update, lambda: index), is_finite, metrics, total]

        taken, _, metrics, total = tf.while_loop(
            lambda index, is_finite, *_: is_finite & (index < count),
            step,
            [
                tf.constant(0),
                tf.constant(True),
                tf.zeros([count, metric_count], dtype),
                tf.zeros(self._total.shape, dtype),
            ],
            parallel_iterations=1,
        )
        return [taken, metrics, total]


def _ordered_sum(leaves: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of `tree.py`, as NumPy computes it and as the update then reads it.

    TensorFlow flushes a denormal number to zero, and NumPy doesn't. For the last addition that is
    the same, since the update flushes its result anyway. For the earlier ones, every term is scaled
    by a power of two under which no sum is denormal, and which changes no rounding. If that
    overflows, the total is not finite.
    """
    root = range(len(leaves))
    if len(leaves) <= 2:
        return tree_sum(root, iter(leaves), add=tf.add)
    scale = 2.0 ** (np.finfo(leaves[0].dtype.as_numpy_dtype).nmant + 1)
    return tree_sum(root, (leaf * scale for leaf in leaves), add=tf.add) * (1 / scale)
