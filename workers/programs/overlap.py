"""Sending gradients to other hosts while the backward pass runs.

A shard's graph ends by joining its results into one flat buffer. A copy of the graph hands each
result to Python as soon as it exists, and the all-reduce reads the buffer from its end. The sum is
elementwise, so this changes no bit. The copy is used only after it has given the original's bits.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import accumulate, count
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import tf_private
from workers.backend.early_results import with_early_results
from workers.backend.graphs import Tensors, caller_of
from workers.backend.memory import on_host
from workers.comm.all_reduce import SMALLEST_BUCKET_BYTES
from workers.comm.communicator import Communicator
from workers.comm.streamed import Streamed
from workers.protocols import digest


class ShardGraph(Protocol):
    captured: Tensors

    def __call__(self, *arrays: Any) -> Tensors: ...

    def definition(self) -> Any:
        """Its `FunctionDef`, or None if it must not run once more than it is asked to."""


class Overlap:
    def __init__(self, width: int) -> None:
        """`width` is how many shards may be computed at once."""
        self._width = width
        self._threads = ThreadPoolExecutor(width, "overlap")
        self._is_on = False
        self._copies: dict[ShardGraph, _Copy | None] = {}

    def follow(self, group: Communicator) -> None:
        """Call this before each stage. Within a host, an exchange only competes for the cores."""
        self._is_on = group.spans_hosts and len(group.held) <= self._width

    def bind(self, graph: ShardGraph, inputs: Sequence[Any]) -> Callable[[], list[Any]]:
        """A call of the graph. It may return at once, with a `Streamed` buffer and futures."""
        if self._is_on and graph not in self._copies:
            self._copies[graph] = _checked_copy(graph, inputs)
        if self._is_on and (copy := self._copies[graph]):
            return partial(copy.start, inputs, self._threads)
        return partial(graph, *inputs)


class _Results:
    """The parts of one call's buffer, as they arrive."""

    def __init__(self) -> None:
        self.parts: dict[int, Array] = {}
        self.call: Future[Tensors]
        self._changed = threading.Condition()

    def add(self, index: int, part: Array) -> None:
        with self._changed:
            self.parts[index] = part
            self._changed.notify()

    def on_end(self, _: Future[Tensors]) -> None:
        with self._changed:
            self._changed.notify()

    def read(self, edges: list[int], span: slice) -> Array:
        """The spans must come from the end to the start. Each frees the parts that it completes."""
        first = int(np.searchsorted(edges, span.start, "right")) - 1
        indices = range(first, int(np.searchsorted(edges, span.stop)))
        with self._changed:
            self._changed.wait_for(lambda: self.call.done() or {*indices} <= self.parts.keys())
        if span.start == 0 or self.call.done():  # no update may begin until the graph has ended
            self.call.result()
        pieces = [
            self.parts[i][max(0, span.start - edges[i]) : span.stop - edges[i]] for i in indices
        ]
        for index in indices[1:]:
            del self.parts[index]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class _Copy:
    """A graph that hands over its results early. Each call has an id, which names its parts."""

    def __init__(self, graph: ShardGraph, inputs: Sequence[Any], outputs: Tensors) -> None:
        self._call_ids = count()
        self._running: dict[int, _Results] = {}
        self._dtype = np.dtype(outputs[0].dtype.as_numpy_dtype)
        self._sparse_count = len(outputs) - 1
        self._edges: list[int] = []  # of the parts in the buffer
        self._definition = with_early_results(graph.definition(), self._receive)
        if self._definition:
            name = self._definition.name
            types = [each.dtype for each in outputs]
            signature = [tf.TensorSpec(None, tf.convert_to_tensor(each).dtype) for each in inputs]

            def call(call_id: tf.Tensor, *tensors: tf.Tensor) -> Tensors:
                return tf_private.call_by_name(name, [*tensors, *graph.captured, call_id], types)

            self._call = caller_of(call, [tf.TensorSpec(None, tf.int64), *signature])

    def gives(self, inputs: Sequence[Any], outputs: Tensors) -> bool:
        """Does it give the very same outputs? This also finds the lengths of the parts."""
        if not self._definition:
            return False
        results = _Results()
        _, *sparse = self._run(inputs, results)
        parts = [results.parts[index] for index in range(len(results.parts))]
        self._edges = [0, *accumulate(map(len, parts))]
        return digest([*parts, *map(on_host, sparse)]) == digest(map(on_host, outputs))

    def start(self, inputs: Sequence[Any], threads: ThreadPoolExecutor) -> list[Any]:
        results = _Results()
        results.call = threads.submit(self._run, inputs, results)
        results.call.add_done_callback(results.on_end)
        dense = Streamed(self._edges[-1], self._dtype, partial(results.read, self._edges))
        return [dense, *(_item(results.call, 1 + index) for index in range(self._sparse_count))]

    def _run(self, inputs: Sequence[Any], results: _Results) -> Tensors:
        call_id = next(self._call_ids)
        self._running[call_id] = results
        try:
            return self._call(np.array(call_id, np.int64), *inputs)
        finally:
            del self._running[call_id]

    def _receive(self, call_id: Array, index: Array, part: Array) -> None:
        self._running[int(call_id)].add(int(index), part)


def _checked_copy(graph: ShardGraph, inputs: Sequence[Any]) -> _Copy | None:
    if graph.definition() is None:
        return None
    outputs = graph(*inputs)
    if on_host(outputs[0]).nbytes <= SMALLEST_BUCKET_BYTES:
        return None
    copy = _Copy(graph, inputs, outputs)
    return copy if copy.gives(inputs, outputs) else None


def _item(call: Future[Tensors], index: int) -> Future[tf.Tensor]:
    """One of a call's outputs. If the call fails, reading its buffer raises first."""
    item = Future[tf.Tensor]()

    def on_end(_: Future[Tensors]) -> None:
        if not call.exception():
            item.set_result(call.result()[index])

    call.add_done_callback(on_end)
    return item
