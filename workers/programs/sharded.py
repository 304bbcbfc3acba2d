"""Running one traced function on several shards side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, Self

import tensorflow as tf

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Setup
from workers.backend.graphs import CalledGraph, Graph, Shape, Tensors, relaxed_shape, spec_of
from workers.comm.communicator import ALONE, Communicator
from workers.data.feed import Batch
from workers.programs.overlap import Overlap

Extras = Callable[[Batch], list[Array]]  # a shard's inputs besides its batch, such as its seed
Rework = Callable[[Graph], Graph]  # makes a replacement for a graph, such as an XLA version
Watch = Callable[[Callable[[], Tensors]], Tensors]  # makes one shard's call, and looks on

_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def run_eagerly(watch: Watch) -> Iterator[None]:
    """Inside, each shard's function is called as it is, through `watch`, and not as a graph."""
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


def watched_calls(
    function: Callable[..., Tensors], batches: Sequence[Batch], extras: Extras
) -> Iterator[Tensors | None] | None:
    """Inside `run_eagerly`, the outputs for each of those batches, which must all have rows."""
    if (watch := _watch.get()) is None:
        return None
    inputs = ([*batch.looked_up, *extras(batch), *batch.arrays] for batch in batches)
    return (watch(partial(function, *map(tf.convert_to_tensor, each))) for each in inputs)


class ShardThreads:
    """Threads that each wait on one shard's graph. TensorFlow's own threads do the work."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._pool = ThreadPoolExecutor(width, "shard")

    @classmethod
    def of(cls, setup: Setup) -> Self:
        """Two threads per core keep the cores busy while Python starts shards. A GPU gets one."""
        cores = max(1, setup.cores // (setup.spec.train.threads or 1))
        return cls(1 if setup.spec.cluster.gpus_per_worker else 2 * cores)

    def run(self, calls: Sequence[Callable[[], Tensors]]) -> Iterator[Tensors]:
        """Yield the results in order. At most `width` calls are running or hold unread results."""
        if self.width == 1 or len(calls) == 1:
            yield from (call() for call in calls)
            return
        running: deque[Future[Tensors]] = deque()
        try:
            for call in calls:
                if len(running) == self.width:
                    yield running.popleft().result()
                running.append(self._pool.submit(call))
            while running:
                yield running.popleft().result()
        finally:  # if one failed, the others may still be calling parameter servers
            wait(running)


class ShardMapper(Protocol):
    def map(
        self, batches: Sequence[Batch], extras: Extras, group: Communicator = ALONE
    ) -> Iterator[Tensors | None]:
        """The outputs for each batch, or None for one with no rows. `group` has the others."""

    def caveats(self) -> list[str]: ...


class ShardFunction:
    """Runs `function(*batch.looked_up, *extras, *batch.arrays)` on batches of any shape.

    Each shard runs alone in its graph, so no optimisation across shards can change its bits.
    Batches of the `usual` shape get a graph with static shapes, which is faster. The others share
    graphs in which the axes that differ have no fixed length.
    """

    def __init__(
        self,
        function: Callable[..., Tensors],
        usual: list[Shape],
        threads: ShardThreads,
        eager: bool,
    ) -> None:
        self._function = function
        self._usual = usual
        self._threads = threads
        self._eager = eager
        self._graphs: dict[Any, Graph] = {}
        self._rework: Rework | None = None
        self._reworked: dict[Any, Graph] = {}
        self.overlap = Overlap(threads.width)  # it is off until it follows a group

    def rework(self, how: Rework) -> None:
        """From now on, run `how(graph)` in place of each graph."""
        self._rework = how
        self._reworked = {}

    def map(
        self, batches: Sequence[Batch], extras: Extras, group: Communicator = ALONE
    ) -> Iterator[Tensors | None]:
        if watched := watched_calls(self._function, batches, extras):
            return watched
        calls = [self._bind(extras(batch), batch) for batch in batches if batch.rows]
        results = (call() for call in calls) if self._eager else self._threads.run(calls)
        return (next(results) if batch.rows else None for batch in batches)

    def variables(self) -> list[tf.Variable]:
        """The variables that the function reads. The list is empty until it has been traced."""
        return next((graph.variables for graph in self._graphs.values()), [])

    def caveats(self) -> list[str]:
        return [caveat for graph in self._graphs.values() for caveat in graph.caveats()]

    def _bind(self, extras: list[Array], batch: Batch) -> Callable[[], Tensors]:
        inputs = [*batch.looked_up, *extras, *(batch.on_device or batch.arrays)]
        if self._eager:
            return lambda: self._function(*map(tf.convert_to_tensor, inputs))
        graph = self.graph_for(extras, batch)  # not in the call, since Keras is not thread-safe
        if isinstance(graph, CalledGraph):
            return self.overlap.bind(graph, inputs)
        return lambda: graph(*inputs)

    def graph_for(self, extras: list[Array], batch: Batch) -> Graph:
        """The graph that computes that batch. It is traced if it is new."""
        inputs = [*batch.looked_up, *extras, *batch.arrays]
        shapes: list[Shape] = [array.shape for array in batch.arrays]
        if shapes != self._usual[: len(shapes)]:
            shapes = list(map(relaxed_shape, shapes, self._usual))
        looked_up = ((None, rows.shape[1]) for rows in batch.looked_up)
        shapes = [*looked_up, *(extra.shape for extra in extras), *shapes]
        key = tuple(zip(shapes, (array.dtype for array in inputs), strict=True))
        if key not in self._graphs:
            self._graphs[key] = Graph(self._function, list(map(spec_of, inputs, shapes)))
        graph = self._graphs[key]
        if self._rework:
            if key not in self._reworked:
                self._reworked[key] = self._rework(graph)
            graph = self._reworked[key]
        return graph


def overlap_exchange(shards: ShardMapper, group: Communicator) -> None:
    """Let those shards' gradients leave for that group while they are computed, if they can."""
    if isinstance(shards, ShardFunction):
        shards.overlap.follow(group)
