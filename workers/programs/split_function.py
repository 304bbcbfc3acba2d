"""Running one traced function on a worker's shards, when they meet the others in the middle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow as tf

from workers.backend.graphs import Graph, Tensors, spec_of
from workers.comm.communicator import ALONE, Communicator
from workers.data.feed import Batch
from workers.programs.sharded import Extras, ShardThreads
from workers.whole_batch.exchange import LoadedSegments, ShardRun, place_of, run_together
from workers.whole_batch.segments import cut
from workers.whole_batch.tracing import SplitGraphs


class SplitFunction:
    """The counterpart of `ShardFunction`. Every worker of the group must call `map` together."""

    def __init__(self, graphs: SplitGraphs, threads: ShardThreads) -> None:
        self._graphs = graphs
        self._threads = threads
        self._loaded: dict[Graph, LoadedSegments] = {}

    def map(
        self, batches: Sequence[Batch], extras: Extras, group: Communicator = ALONE
    ) -> Iterator[Tensors | None]:
        shards = [self._start(batch, extras) if batch.rows else None for batch in batches]
        return iter(run_together(shards, group, self._threads.run))

    def traced(self) -> list[Graph]:
        return list(self._loaded)

    def variables(self) -> list[tf.Variable]:
        return next((graph.variables for graph in self._loaded), [])

    def caveats(self) -> list[str]:
        return [caveat for graph in self._loaded for caveat in graph.caveats()]

    def _start(self, batch: Batch, extras: Extras) -> ShardRun:
        arguments = extras(batch)
        leading = [spec_of(rows, (None, rows.shape[1])) for rows in batch.looked_up]
        leading += [spec_of(each, each.shape) for each in arguments]
        graph = self._graphs.graph_for(leading, batch.arrays, batch.step_rows)
        if graph not in self._loaded:
            self._loaded[graph] = LoadedSegments(cut(graph), graph.captured)
        inputs = [*batch.looked_up, *arguments, *(batch.on_device or batch.arrays)]
        place = place_of(batch.start, batch.rows, batch.step_rows)
        return ShardRun(self._loaded[graph], place, inputs)
