"""Running one traced function on a worker's shards, when its graph has collectives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from workers.backend.graphs import Graph, Tensors, spec_of
from workers.comm.communicator import ALONE, Communicator
from workers.data.feed import Batch
from workers.programs.sharded import Extras, watched_calls
from workers.whole_batch.running import LoadedSegments, SegmentRunner, ShardCall
from workers.whole_batch.segments import Segments, cut
from workers.whole_batch.tracing import SplitGraphs


class SplitFunction:
    """The counterpart of `ShardFunction`. Every worker of the group must call `map` together."""

    def __init__(self, graphs: SplitGraphs) -> None:
        self._graphs = graphs
        self._runner = SegmentRunner()
        self._loaded: dict[Graph, LoadedSegments] = {}
        self._cut: Callable[[Graph], Segments] = cut

    def cut_with(self, how: Callable[[Graph], Segments]) -> None:
        """From now on, run the segments that `how` makes, such as ones for XLA."""
        self._cut = how
        self._loaded = {}

    def map(
        self, batches: Sequence[Batch], extras: Extras, group: Communicator = ALONE
    ) -> Iterator[Tensors | None]:
        if watched := watched_calls(self._graphs.function, batches, extras):
            return watched
        calls = [self._call(batch, extras) if batch.rows else None for batch in batches]
        return iter(self._runner.run(calls, group))

    def variables(self) -> list[tf.Variable]:
        return next((graph.variables for graph in self._loaded), [])

    def caveats(self) -> list[str]:
        return [caveat for graph in self._loaded for caveat in graph.caveats()]

    def _call(self, batch: Batch, extras: Extras) -> ShardCall:
        arguments = extras(batch)
        leading = [spec_of(rows, (None, rows.shape[1])) for rows in batch.looked_up]
        leading += [spec_of(each, each.shape) for each in arguments]
        graph = self._graphs.graph_for(leading, batch.arrays, batch.step_rows)
        if graph not in self._loaded:
            self._loaded[graph] = LoadedSegments(self._cut(graph), graph.captured)
        inputs = [*batch.looked_up, *arguments, *(batch.on_device or batch.arrays)]
        return ShardCall(self._loaded[graph], inputs, batch.start, batch.rows, batch.step_rows)
