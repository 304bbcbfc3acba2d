"""Tracing a shard's function for each shape of shard, in a process that never runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.graphs import (
    Graph,
    Shape,
    Tensors,
    relaxed_shape,
    spec_of,
)
from workers.backend.stateless import drawing_from
from workers.comm.communicator import ALONE, Communicator
from workers.data.feed import Batch
from workers.programs.sharded import Extras
from workers.whole_batch.plan import SplitPlan
from workers.whole_batch.tracing import SplitGraphs


class ShardTracer:
    """A `ShardMapper` that traces a graph for a shard's shapes, and runs none."""

    def __init__(
        self, function: Callable[..., Tensors], usual: Batch, plan: SplitPlan | None
    ) -> None:
        def seeded(key: tf.Tensor, *inputs: tf.Tensor) -> Tensors:
            with drawing_from(lambda: key):
                return function(key, *inputs)

        self.has_collectives = plan is not None
        self._function = seeded
        self._usual: list[Shape] = [array.shape for array in usual.arrays]
        self._split = SplitGraphs(seeded, plan, self._usual, usual.step_rows) if plan else None
        self._graphs: dict[Any, Graph] = {}

    def map(
        self, batches: Sequence[Batch], extras: Extras, group: Communicator = ALONE
    ) -> Iterator[Tensors | None]:
        for batch in batches:
            _, weight = extras(batch)
            self.graph(weight.shape, batch.arrays, batch.step_rows)
        return iter([None] * len(batches))

    def caveats(self) -> list[str]:
        return []

    def graph(self, weight: Shape, arrays: list[Array], step_rows: int) -> Graph:
        """As in a job, the usual shapes get a static graph, and the others share looser ones."""
        extras = [tf.TensorSpec([2], tf.int64), tf.TensorSpec(weight, tf.float64)]
        if self._split:
            return self._split.graph_for(extras, arrays, step_rows)
        shapes: list[Shape] = [array.shape for array in arrays]
        if shapes != self._usual:
            relaxed = [
                shape and relaxed_shape(shape, each)
                for shape, each in zip(shapes, self._usual, strict=True)
            ]
            with suppress(Exception):  # the model may need static shapes, which `fit` gives it
                return self._traced(extras, relaxed, arrays)
        return self._traced(extras, shapes, arrays)

    def _traced(
        self, extras: list[tf.TensorSpec], shapes: list[Shape], arrays: list[Array]
    ) -> Graph:
        specs = tuple(map(spec_of, arrays, shapes))
        if specs not in self._graphs:
            self._graphs[specs] = Graph(self._function, [*extras, *specs])
        return self._graphs[specs]
