"""Tracing a shard's function with its collectives, for each shape of shard and batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.graphs import Graph, Shape, Tensors, relaxed_shape, spec_of
from workers.whole_batch.call_split import CallSplit
from workers.whole_batch.collectives import ShardPosition, refuse_nested_collectives
from workers.whole_batch.plan import SplitPlan
from workers.whole_batch.split import NormSplit


class SplitGraphs:
    """The shards of one batch must have the same collectives, so all get the same kind of graph.

    For a batch of the usual size, that has a static number of rows. Other batches share a graph
    that has none, unless the step can't be traced so.
    """

    def __init__(
        self,
        function: Callable[..., Tensors],
        plan: SplitPlan,
        usual: Sequence[Shape],
        usual_step_rows: int,
    ) -> None:
        self.function = function
        self._plan = plan
        self._usual = usual
        self._usual_step_rows = usual_step_rows
        self._by_shapes: dict[object, Graph] = {}  # so that a failed trace is not tried again
        self._by_signature: dict[object, Graph] = {}

    def graph_for(
        self, leading: list[tf.TensorSpec], arrays: Sequence[Array], step_rows: int
    ) -> Graph:
        """`leading` describes the inputs that come before the shard's arrays."""
        key = step_rows, *((array.shape, array.dtype) for array in arrays)
        if key not in self._by_shapes:
            self._by_shapes[key] = self._loosest(leading, arrays, step_rows)
        return self._by_shapes[key]

    def _loosest(
        self, leading: list[tf.TensorSpec], arrays: Sequence[Array], step_rows: int
    ) -> Graph:
        is_usual = step_rows == self._usual_step_rows
        rows = len(arrays[0]) if is_usual else None
        exact = [spec_of(array, array.shape) for array in arrays]
        relaxed = [
            spec_of(array, (rows, *relaxed_shape(array.shape, usual)[1:]))
            for array, usual in zip(arrays, self._usual, strict=False)
        ]
        if relaxed != exact:
            with suppress(Exception):  # the step may need static shapes, which `fit` gives it
                return self._traced((*leading, *relaxed), rows, step_rows if is_usual else None)
        return self._traced((*leading, *exact), len(arrays[0]), step_rows)

    def _traced(
        self, signature: tuple[tf.TensorSpec, ...], rows: int | None, step_rows: int | None
    ) -> Graph:
        if (key := (signature, step_rows)) not in self._by_signature:
            self._by_signature[key] = traced_with_collectives(
                self.function, list(signature), self._plan, rows, step_rows
            )
        return self._by_signature[key]


def traced_with_collectives(
    function: Callable[..., Tensors],
    signature: list[tf.TensorSpec],
    plan: SplitPlan,
    rows: int | None,
    step_rows: int | None,
) -> Graph:
    """The graph takes the shard's position, and then the function's inputs.

    `rows` and `step_rows` are None in a graph for batches of any size.
    """

    splits: list[NormSplit] = []

    def with_position(numbers: tf.Tensor, *inputs: tf.Tensor) -> Tensors:
        start, own, whole = tf.unstack(numbers)
        position = ShardPosition(start, own, whole, rows, step_rows)
        splits.append(
            CallSplit(plan, position) if plan.sees_all_rows else NormSplit(plan, position)
        )
        with splits[-1].tracing():
            return function(*inputs)

    graph = Graph(with_position, [tf.TensorSpec([3], tf.int64), *signature])
    splits.pop().check()
    refuse_nested_collectives(graph.traced.graph)
    return graph
