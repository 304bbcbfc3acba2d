"""Turning a traced step into messages, with the variables and lookup tables that it captures."""

from __future__ import annotations

import gc
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.backend import tf_private
from workers.backend.graphs import (
    Graph,
    is_repeatable,
    nodes_of,
    random_caveats,
)
from workers.data.feed import Batch
from workers.programs.sharded import Rework
from workers.programs.step_graphs import StepGraphs
from workers.programs.xla import Compiler
from workers.script import randomness
from workers.script.tracing import ShardTracer
from workers.shipped.messages import ShippedGraph, ShippedStage, ShippedStep
from workers.whole_batch.segments import cut

_OP_LIBRARIES = ("tensorflow_text",)  # workers import these too, if the script has


class Shipper:
    """`step` and `shard_graphs` are all that a worker needs, besides the variables' values."""

    def __init__(
        self, trace: Callable[[], StepGraphs], first: Batch, spec: Spec, compiler: Compiler
    ) -> None:
        self.shard_graphs: list[ShippedGraph] = []  # it grows as shards of new shapes come
        self.caveats: list[str] = []
        self._spec = spec
        self._compiler = compiler
        self._indices: dict[Graph, int] = {}  # in `shard_graphs`
        # A worker in this process uses their functions, which TensorFlow drops with their graph.
        self._xla_graphs: list[Graph] = []
        self._by_shapes: dict[Any, tuple[int, ...]] = {}
        self._operations: list[bytes] = []

        # A graph doesn't list the variables whose handles it took without reading them.
        used: dict[int, tf.Variable | None] = {}

        def on_use(handle: tf.Tensor, variable: tf.Variable | None) -> None:
            if variable is not None:
                used[id(handle)] = variable

        with self._tracing(), tf_private.watching_resources(on_use):
            self._graphs = graphs = trace()
            computes = self._trace_shard(first.arrays, first.step_rows)
        updates = [graphs.begin, *(stage.apply for stage in graphs.stages), graphs.end]
        every = [*computes, *filter(None, updates)]
        used |= {id(variable.handle): variable for each in every for variable in each.variables}
        captured = {id(tensor): tensor for each in every for tensor in each.traced.captured_inputs}
        handles = [tensor for tensor in captured.values() if tensor.dtype == tf.resource]

        self.variables: list[tf.Variable] = [used[id(each)] for each in handles if id(each) in used]
        others = [each for each in handles if id(each) not in used]
        in_order = [*(variable.handle for variable in self.variables), *others]
        self._resources = {id(handle): index for index, handle in enumerate(in_order)}
        self.scratch = {self._resources.get(id(each.handle), -1) for each in graphs.scratch}
        self.written = self._written_by(every) - self.scratch
        if len(computes) > 1 and (written := self._written_by(computes)):
            raise JobError(
                f"the step writes to the tf.Variable {self.variables[min(written)].name!r}, and "
                "orch computes this step in several passes. Make that a keras.Variable."
            )
        self.step = self._describe(_static_tables(others))
        self.graphs_for(first.arrays, first.step_rows)
        # It changes with the model's operations and constants, and not with their names.
        self.fingerprint = hashlib.sha256(b"".join(sorted(self._operations))).hexdigest()

    def graphs_for(self, shard: list[Array], step_rows: int) -> tuple[int, ...]:
        """The indices of the graphs that compute that shard. New shapes may need tracing."""
        key = step_rows, *((array.shape, array.dtype) for array in shard)
        if key not in self._by_shapes:
            with self._tracing():
                graphs = self._trace_shard(shard, step_rows)
            for graph in graphs:
                if graph not in self._indices:
                    self._indices[graph] = len(self.shard_graphs)
                    self.shard_graphs.append(self._ship_shard(graph))
            self._by_shapes[key] = tuple(self._indices[graph] for graph in graphs)
        return self._by_shapes[key]

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """With determinism on, as it is in a worker on a GPU, some losses use other operations."""
        is_deterministic = self._spec.needs_gpu_determinism
        determinism = tf_private.op_determinism() if is_deterministic else nullcontext()
        with randomness.isolated(self._spec.seed), determinism:
            yield

    def _trace_shard(self, shard: list[Array], step_rows: int) -> list[Graph]:
        graphs = self._graphs
        weight = () if graphs.loss_terms is None else (1 + graphs.loss_terms,)
        tracers = [*(stage.compute for stage in graphs.stages), graphs.counts]
        return [
            each.graph(weight, shard, step_rows)
            for each in tracers
            if isinstance(each, ShardTracer)
        ]

    def _written_by(self, graphs: list[Graph]) -> set[int]:
        handles = (h for graph in graphs for h in tf_private.written_resources(graph.traced))
        indices = {self._resources[id(handle)] for handle in handles}
        return {index for index in indices if index < len(self.variables)}

    def _describe(self, tables: list[tuple[Array, Array]]) -> ShippedStep:
        graphs = self._graphs
        stages = []
        for stage in graphs.stages:
            outputs = [
                (tuple(length or 0 for length in spec.shape), spec.dtype.name)
                for spec in stage.apply.signature
            ]
            apply = self._ship_with_xla(stage.apply, self._compiler.update)
            stages.append(ShippedStage(apply, outputs, stage.metric_count))
        return ShippedStep(
            modules=[name for name in _OP_LIBRARIES if name in sys.modules],
            variables=[(tuple(each.shape), each.dtype.name) for each in self.variables],
            tables=tables,
            stages=stages,
            loss_terms=graphs.loss_terms,
            needs_counts=graphs.counts is not None,
            has_collectives=self._has_collectives,
            begin=self._ship(graphs.begin) if graphs.begin else None,
            early_variables=[self._resources[id(v.value.handle)] for v in graphs.early_variables],
            end=self._ship(graphs.end) if graphs.end else None,
            metric_order=graphs.metric_order,
        )

    @property
    def _has_collectives(self) -> bool:
        tracer = self._graphs.stages[0].compute
        return isinstance(tracer, ShardTracer) and tracer.has_collectives

    def _ship_shard(self, graph: Graph) -> ShippedGraph:
        if not self._has_collectives:
            return self._ship_with_xla(graph, self._compiler.shard)
        segments = cut(graph)
        shipped = replace(self._ship(graph), functions=[], segments=segments)
        if not self._compiler.compiles_segments(graph):
            return shipped
        return replace(
            shipped, compiled=replace(shipped, segments=replace(segments, with_xla=True))
        )

    def _ship_with_xla(self, graph: Graph, compile_: Rework) -> ShippedGraph:
        """With its XLA version, if it has one. Only a worker can tell whether XLA takes that."""
        shipped = self._ship(graph)
        with self._tracing():
            compiled = compile_(graph)
        if compiled is graph:
            return shipped
        self._xla_graphs.append(compiled)
        return replace(shipped, compiled=replace(shipped, **self._functions_of(compiled)))

    def _ship(self, graph: Graph) -> ShippedGraph:
        definition = graph.traced.graph.as_graph_def()
        for node in nodes_of(definition):
            if "PyFunc" in node.op:
                raise JobError(
                    f"the step calls Python from its graph, at {node.name!r}, by tf.py_function or "
                    "tf.numpy_function. Workers get only the graph. Write that with keras.ops, or "
                    "move it into the input pipeline or a callback."
                )
            is_number = node.op == "Const" and node.attr["dtype"].type != tf.string
            constant = node.attr["value"].SerializeToString() if is_number else b""
            self._operations.append(hashlib.sha256(node.op.encode() + constant).digest())
        self.caveats += [each for each in random_caveats(definition) if each not in self.caveats]
        return ShippedGraph(
            input_types=[spec.dtype.name for spec in graph.signature],
            output_types=[tensor.dtype.name for tensor in graph.traced.outputs],
            is_repeatable=is_repeatable(definition),
            writes_variables=bool(self._written_by([graph])),
            **self._functions_of(graph),
        )

    def _functions_of(self, graph: Graph) -> dict[str, Any]:
        """The fields of a `ShippedGraph` in which its XLA version differs."""
        own = graph.traced.function_def
        called = graph.traced.graph.as_graph_def().library.function
        return {
            "name": own.signature.name,
            "functions": [each.SerializeToString() for each in (*called, own)],
            "captured": [self._captured(tensor) for tensor in graph.traced.captured_inputs],
        }

    def _captured(self, tensor: tf.Tensor) -> Array | int:
        if tensor.dtype.is_numpy_compatible:
            return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
        if id(tensor) not in self._resources:
            raise JobError(
                "for a batch of a new shape, the step uses a variable or a table that it did not "
                "use for the first batch. Have it use the same ones for every batch."
            )
        return self._resources[id(tensor)]


def _static_tables(handles: list[tf.Tensor]) -> list[tuple[Array, Array]]:
    """The keys and values behind each handle. A closure may hold a table, so search all objects."""
    if not handles:
        return []
    kind = tf_private.lookup_table_class()
    found = (each for each in gc.get_objects() if issubclass(type(each), kind))
    tables = {id(table.resource_handle): table for table in found}
    if any(id(handle) not in tables for handle in handles):
        raise JobError(
            "the step uses something that lives only in the script's process, such as a summary "
            "writer, an iterator, a mutable table or a tokenizer's model. Workers get variables "
            "and static lookup tables. Move the rest into the input pipeline or a callback."
        )
    exported = (tables[id(handle)].export() for handle in handles)
    return [(keys.numpy(), values.numpy()) for keys, values in exported]
