"""Running a worker's shards from collective to collective.

The shards' segments are called from one graph, so TensorFlow runs them side by side. Batch norm's
sums are in that graph too, since going from one graph to the next costs more than a small layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import tf_private
from workers.backend.graphs import Tensors, caller_of, to_tensor
from workers.comm.communicator import ALONE, Communicator
from workers.comm.tree import tree_sum
from workers.whole_batch import exchange
from workers.whole_batch.segments import Collective, Function, Segments

Live = dict[int, tf.Tensor]  # by their numbers, a shard's tensors that are still needed

_TRIES_FOR_A_CAUSE = 5


class LoadedSegments:
    def __init__(self, segments: Segments, captured: Tensors) -> None:
        for function in segments.definitions:
            tf_private.add_function(function)
        self.segments = segments.segments
        self.outputs = segments.outputs
        self._with_xla = segments.with_xla
        self.captured: Live = dict(enumerate(captured, segments.arguments - len(captured)))
        self.schedule: exchange.Schedule = [segment.collectives for segment in self.segments]

    def call(self, function: Function, live: Live) -> Live:
        """Add a call to the graph that is being traced, and return its outputs."""
        arguments = [live[number] for number in function.inputs]
        types = list(map(tf.as_dtype, function.output_types))
        outputs = tf_private.call_by_name(function.name, arguments, types, self._with_xla)
        return dict(zip(function.outputs, outputs, strict=True))


Graphs = tuple[LoadedSegments | None, ...]  # of each shard; one with no rows has none


@dataclass(frozen=True)
class ShardCall:
    graph: LoadedSegments
    inputs: Sequence[Any]
    start: int  # the index of its first row in the batch
    rows: int
    step_rows: int

    def arguments(self) -> Live:
        position = np.array([self.start, self.rows, self.step_rows], np.int64)
        return dict(enumerate(map(to_tensor, [position, *self.inputs])))


class SegmentRunner:
    def __init__(self) -> None:
        self._stretches: dict[tuple[Graphs, range, bool], _Stretch] = {}

    def run(self, calls: Sequence[ShardCall | None], group: Communicator) -> list[Tensors | None]:
        """The outputs of each shard that this worker holds. Every worker must call this together.

        One shard of a larger batch, with no group, is a dry run: its copies stand in for others.
        """
        graphs = tuple(call.graph if call else None for call in calls)
        live = [call.arguments() if call else {} for call in calls]
        schedule = exchange.common_schedule([graph.schedule for graph in graphs if graph], group)
        is_alone = group.size == 1
        is_dry_run = is_alone and len(calls) == 1 and all(c and c.rows < c.step_rows for c in calls)
        first = 0
        for index, collectives in enumerate(schedule):
            if any(graphs):
                if collectives and all(each.is_small_sum for each in collectives):
                    continue
                key = graphs, range(first, index + 1), is_alone
                if key not in self._stretches:
                    self._stretches[key] = _Stretch(*key, live)
                self._stretches[key].run(live, group)
            first = index + 1
            results = exchange.perform(collectives, _parts(graphs, index, live), group)
            if is_dry_run:
                results = list(map(_repeated, collectives, results))
            _hand_out(results, graphs, index, live)
        return [
            [tensors[number] for number in graph.outputs] if graph else None
            for graph, tensors in zip(graphs, live, strict=True)
        ]


class _Stretch:
    """One graph, which calls some consecutive segments of every shard, and sums between them."""

    def __init__(self, graphs: Graphs, segments: range, is_alone: bool, live: list[Live]) -> None:
        self._graphs = graphs
        self._segments = segments
        self._sums = _add_in_graph if is_alone else self._add_in_group
        self._group = ALONE  # that of the current call
        self._error: Exception | None = None
        run = [
            (shard, function)
            for shard, graph in enumerate(graphs)
            if graph
            for index in segments
            for function in graph.segments[index].functions
        ]
        # Each of these names a tensor by its shard and its number.
        taken = dict.fromkeys((shard, n) for shard, function in run for n in function.inputs)
        made = [(shard, n) for shard, function in run for n in function.outputs]
        freed = {(shard, n) for shard, function in run for n in function.freed}
        self._inputs = [(shard, n) for shard, n in taken if n in live[shard]]
        self._outputs = [each for each in made if each not in freed]
        self._freed = [each for each in self._inputs if each in freed]
        signature = [tf.TensorSpec(None, live[shard][n].dtype) for shard, n in self._inputs]
        # Shards only read variables, so none needs to wait for another.
        self._call = caller_of(self._trace, signature, orders_effects=False)

    def run(self, live: list[Live], group: Communicator) -> None:
        self._group = group
        self._error = None
        inputs = [live[shard][number] for shard, number in self._inputs]
        try:
            outputs = self._call(*inputs)
        except tf.errors.OpError as error:
            if self._error:  # such as a lost peer, which TensorFlow has turned into its own error
                raise self._error from None
            if isinstance(error, tf.errors.CancelledError):
                self._raise_cause(inputs)
            raise
        for shard, number in self._freed:
            del live[shard][number]
        for (shard, number), tensor in zip(self._outputs, outputs, strict=True):
            live[shard][number] = tensor

    def _raise_cause(self, inputs: Tensors) -> None:
        """When a shard fails, TensorFlow cancels the others, and now and then reports only that.

        Shards change no state, so the call can be repeated, unless peers take part in its sums.
        """
        if self._group.size > 1 and len(self._segments) > 1:
            return
        for _ in range(_TRIES_FOR_A_CAUSE):
            try:
                self._call(*inputs)
            except tf.errors.CancelledError:
                continue
            except tf.errors.OpError as cause:
                raise cause from None

    def _trace(self, *inputs: tf.Tensor) -> Tensors:
        graphs = self._graphs
        live = [dict(graph.captured) if graph else {} for graph in graphs]
        for (shard, number), tensor in zip(self._inputs, inputs, strict=True):
            live[shard][number] = tensor
        for index in self._segments:
            common: dict[LoadedSegments, Live] = {}  # shards that have one graph share these
            for graph, tensors in zip(graphs, live, strict=True):
                if graph:
                    segment = graph.segments[index]
                    if segment.common and graph not in common:
                        common[graph] = graph.call(segment.common, tensors)
                    tensors |= common.get(graph, {})
                    tensors |= graph.call(segment.own, tensors)
            if index != self._segments[-1]:
                collectives = next(filter(None, graphs)).schedule[index]
                _hand_out(self._sums(collectives, _parts(graphs, index, live)), graphs, index, live)
        return [live[shard][number] for shard, number in self._outputs]

    def _add_in_group(self, collectives: list[Collective], parts: list[Tensors | None]) -> Tensors:
        """This holds one of TensorFlow's threads, but every later segment needs its results."""

        def add(*arrays: Array) -> list[Array]:
            given = iter(arrays)
            ours = [each and [next(given) for _ in each] for each in parts]
            try:
                return exchange.small_sums(collectives, ours, self._group)
            except Exception as error:
                self._error = error
                raise

        tensors = [tensor for each in parts if each for tensor in each]
        return list(
            tf.nest.flatten(tf.numpy_function(add, tensors, [tf.float64] * len(collectives)))
        )


def _add_in_graph(collectives: list[Collective], parts: list[Tensors | None]) -> Tensors:
    def total(index: int) -> tf.Tensor:
        return tree_sum(range(len(parts)), exchange.terms(collectives, parts, index), add=tf.add)

    return list(map(total, range(len(collectives))))


def _parts(graphs: Graphs, index: int, live: list[Live]) -> list[Tensors | None]:
    """What each shard brings to the collectives that follow that segment."""
    return [
        [tensors[number] for number in graph.segments[index].parts] if graph else None
        for graph, tensors in zip(graphs, live, strict=True)
    ]


def _hand_out(results: Tensors, graphs: Graphs, index: int, live: list[Live]) -> None:
    for graph, tensors in zip(graphs, live, strict=True):
        if graph:
            tensors.update(zip(graph.segments[index].parts, results, strict=True))


def _repeated(collective: Collective, part: tf.Tensor) -> tf.Tensor:
    if collective.kind == "sum" or collective.length is None:
        return part
    return tf.gather(part, np.arange(collective.length) % len(part))
