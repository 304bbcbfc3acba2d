"""Cutting a shard's graph at its collectives, into functions that run one after another.

So no shard ever waits on a thread for another, and none can deadlock. Collectives that don't depend
on each other, as in a model's two branches, end the same segment.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import Any

import tensorflow as tf

from workers.backend import tf_private
from workers.backend.graphs import Graph
from workers.whole_batch.collectives import Kind, collective_kind

_MOST_SMALL = 1 << 15  # numbers in a sum
_READS = ("ReadVariableOp", "ResourceGather")


@dataclass(frozen=True)
class Collective:
    kind: Kind
    dtype: str
    length: int | None  # of the result's first axis

    @property
    def is_small_sum(self) -> bool:
        """As batch norm's are. In float64 they are never denormal, so any library may add them."""
        return self.kind == "sum" and self.dtype == "float64" and (self.length or 0) <= _MOST_SMALL


@dataclass(frozen=True)
class Function:
    """Tensors are named by numbers. The graph's arguments come first, with the captured ones."""

    name: str
    inputs: list[int]
    outputs: list[int]
    output_types: list[str]
    freed: list[int]  # no later function needs these


@dataclass(frozen=True)
class Segment:
    common: Function | None  # what is the same for all shards, such as a loss on the whole batch
    own: Function
    collectives: list[Collective]

    @property
    def functions(self) -> list[Function]:
        return [self.common, self.own] if self.common else [self.own]

    @property
    def parts(self) -> list[int]:
        """The outputs that go to the collectives, whose results then replace them."""
        return self.own.outputs[: len(self.collectives)]


@dataclass(frozen=True)
class Segments:
    definitions: list[bytes]  # `FunctionDef`s: those that the segments call, and then their own
    segments: list[Segment]
    arguments: int  # how many the graph has
    outputs: list[int]
    with_xla: bool = False


def cut(graph: Graph, with_xla: bool = False) -> Segments:
    return replace(_Cutter(graph).segments(), with_xla=with_xla)


class _Cutter:
    """An operation goes into the earliest segment that has its inputs.

    Constants and reads of variables are instead repeated in each segment that uses them, so that
    TensorFlow can still fold them.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = traced = graph.traced.graph
        self._definition = graph.traced.function_def
        arguments = {tensor.op for tensor in traced.inputs}
        body = [op for op in traced.get_operations() if op not in arguments]
        self._nodes = dict(zip(body, self._definition.node_def, strict=True))
        self._names = self._tensor_names()
        self._effects = [op for op in traced.control_outputs if op.type not in _READS]
        needed = _ancestors([*(tensor.op for tensor in traced.outputs), *self._effects])
        self._repeated: set[tf.Operation] = set()
        self._segment_of: dict[tf.Operation, int] = {}
        self._common: set[tf.Operation] = set()
        self._captured = {tensor.op for tensor in traced.internal_captures}
        for op in TopologicalSorter(needed).static_order():
            if op not in arguments:
                self._place(op)
        # With the results in the last segment, no segment can be pruned from its caller.
        last = max(self._segment_of.values(), default=0)
        for tensor in traced.outputs:
            self._repeated.discard(tensor.op)
            self._common.discard(tensor.op)
            self._segment_of[tensor.op] = last
        self._numbers = {tensor.name: index for index, tensor in enumerate(traced.inputs)}
        self._wanted = {tensor.name for tensor in traced.outputs}  # by the functions made so far
        self._definitions = list(traced.as_graph_def().library.function)

    def segments(self) -> Segments:
        members: list[list[tf.Operation]] = [[] for _ in range(max(self._segment_of.values()) + 1)]
        for op in self._nodes:  # as they were traced, which is an order that all shards share
            if op in self._segment_of:
                members[self._segment_of[op]].append(op)
        segments: list[Segment] = []
        for operations in reversed(members):  # a function's outputs are what the later ones take
            own = self._function([op for op in operations if op not in self._common])
            shared = [op for op in operations if op in self._common]
            is_used = any(tensor.name in self._wanted for op in shared for tensor in op.outputs)
            common = self._function(shared) if is_used else None
            collectives = [_collective(op) for op in operations if collective_kind(op)]
            segments.insert(0, Segment(common, own, collectives))
        serialised = [each.SerializeToString() for each in self._definitions]
        outputs = self._numbered(self._graph.outputs)
        return Segments(serialised, segments, len(self._graph.inputs), outputs)

    def _function(self, operations: list[tf.Operation]) -> Function:
        body = self._with_repeated(operations)
        inputs = self._inputs_of(body)
        outputs = [op.outputs[0] for op in operations if collective_kind(op)]
        others = (tensor for op in operations if not collective_kind(op) for tensor in op.outputs)
        outputs += [tensor for tensor in others if tensor.name in self._wanted]
        freed = [tensor for tensor in inputs if tensor.name not in self._wanted]
        self._wanted.update(tensor.name for tensor in inputs)
        self._definitions.append(self._define(body, inputs, outputs))
        return Function(
            name=self._definitions[-1].signature.name,
            inputs=self._numbered(inputs),
            outputs=self._numbered(outputs),
            output_types=[tensor.dtype.name for tensor in outputs],
            freed=self._numbered(freed),
        )

    def _tensor_names(self) -> dict[str, str]:
        """From each used tensor's name in the graph, to its name in the function's definition."""
        names: dict[str, str] = {}
        for op, node in self._nodes.items():
            names |= {
                tensor.name: name for tensor, name in zip(op.inputs, node.input, strict=False)
            }
        for tensor, output in zip(
            self._graph.outputs, self._definition.signature.output_arg, strict=True
        ):
            names[tensor.name] = self._definition.ret[output.name]
        return names

    def _place(self, op: tf.Operation) -> None:
        sources = [tensor.op for tensor in _inputs(op)]
        is_from_constants = all(s in self._repeated and s.type not in _READS for s in sources)
        is_constant = (
            is_from_constants and not tf_private.is_stateful(op) and not collective_kind(op)
        )
        if op.outputs and (is_constant or op.type == "ReadVariableOp"):
            self._repeated.add(op)
            return
        earlier = (each for each in (*sources, *op.control_inputs) if each in self._segment_of)
        ready = (self._segment_of[each] + bool(collective_kind(each)) for each in earlier)
        self._segment_of[op] = max(ready, default=0)
        is_pure = op.outputs and not tf_private.is_stateful(op) and not collective_kind(op)
        if is_pure and not op.control_inputs and all(map(self._is_same_for_all, sources)):
            self._common.add(op)

    def _is_same_for_all(self, op: tf.Operation) -> bool:
        if collective_kind(op):
            return not _collective(op).is_small_sum  # what follows those is not worth a call
        return op in self._common or op in self._repeated or op in self._captured

    def _with_repeated(self, operations: list[tf.Operation]) -> list[tf.Operation]:
        body = dict.fromkeys(operations)
        pending = list(operations)
        while pending:
            for tensor in _inputs(pending.pop()):
                if tensor.op in self._repeated and tensor.op not in body:
                    body[tensor.op] = None
                    pending.append(tensor.op)
        return list(body)

    @staticmethod
    def _inputs_of(body: list[tf.Operation]) -> list[tf.Tensor]:
        inside = set(body)
        used = {tensor.name: tensor for op in body for tensor in _inputs(op)}
        return [tensor for tensor in used.values() if tensor.op not in inside]

    def _numbered(self, tensors: Iterable[tf.Tensor]) -> list[int]:
        return [self._numbers.setdefault(each.name, len(self._numbers)) for each in tensors]

    def _define(
        self, body: list[tf.Operation], inputs: list[tf.Tensor], outputs: list[tf.Tensor]
    ) -> Any:
        function = type(self._definition)()
        signature = function.signature
        signature.name = f"{self._definition.signature.name}_part_{len(self._definitions)}"
        signature.is_stateful = True
        function.attr[tf_private.NO_INLINE].b = True  # so that it has the same bits in any caller
        arguments = {tensor.name: f"orch_input_{place}" for place, tensor in enumerate(inputs)}
        for place, tensor in enumerate(inputs):
            signature.input_arg.add(name=arguments[tensor.name], type=tensor.dtype.as_datatype_enum)
            if tensor.dtype.is_numpy_compatible:
                shapes = function.arg_attr[place].attr["_output_shapes"].list.shape
                shapes.append(tensor.shape.as_proto())

        inside = set(body)
        for op in body:
            node = function.node_def.add()
            node.CopyFrom(self._nodes[op])
            node.input[:] = [arguments.get(t.name) or self._names[t.name] for t in _inputs(op)]
            node.input.extend(f"^{self._nodes[c].name}" for c in op.control_inputs if c in inside)
            if collective_kind(op):
                node.op = "Identity"
                node.ClearField("attr")
                node.attr["T"].type = op.outputs[0].dtype.as_datatype_enum

        for place, tensor in enumerate(outputs):
            name = f"orch_output_{place}"
            signature.output_arg.add(name=name, type=tensor.dtype.as_datatype_enum)
            function.ret[name] = self._names[tensor.name]
        for name in (self._nodes[op].name for op in self._effects if op in inside):
            signature.control_output.append(name)
            function.control_ret[name] = name
        return function


def _collective(op: tf.Operation) -> Collective:
    kind, result = collective_kind(op), op.outputs[0]
    assert kind
    return Collective(kind, result.dtype.name, result.shape[0])


def _inputs(op: tf.Operation) -> Iterator[tf.Tensor]:
    """Look through `tf.custom_gradient`'s identity, which ties each result to the arguments."""
    for tensor in op.inputs:
        while tensor.op.type == "IdentityN" and not tensor.op.control_inputs:
            tensor = tensor.op.inputs[tensor.value_index]
        yield tensor


def _ancestors(roots: list[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
    """The roots and all that they need, each with its prerequisites."""
    found: dict[tf.Operation, list[tf.Operation]] = {}
    pending = list(roots)
    while pending:
        if (op := pending.pop()) not in found:
            found[op] = list(_prerequisites(op))
            pending += found[op]
    return found


def _prerequisites(op: tf.Operation) -> Iterator[tf.Operation]:
    """TensorFlow makes a function's results wait for all of its reads, even those of no use."""
    yield from (tensor.op for tensor in _inputs(op))
    yield from (each for each in op.control_inputs if each.type not in _READS)
