"""XLA on a CPU: which graphs gain from it, and keeping the checks of indices that it drops.

XLA saves the cost of starting each operation, and has slower kernels for convolutions, pooling and
large products. So it wins on a graph of many small operations, such as a narrow recurrent layer.
The rule decides the bits of a run, so a change to it needs a new run format.
"""

from __future__ import annotations

import math

import tensorflow as tf

from workers.backend.graphs import Graph, Tensors

_FEWEST_OPERATIONS = 400  # with fewer, the gain is not worth a second of compiling
_MOST_OPERATIONS = 4000  # more would take too long to compile. A loop counts once.
_MOST_MEAN_SIZE = 4096  # how many numbers the result of an average operation may have
_LOOP_TURNS = 16  # a guess, by which the operations in a loop are weighted

_FREE = {"Const", "Identity", "IdentityN", "NoOp", "Placeholder"}
# A graph with any other is not compiled. Of their checks, XLA drops only those of `_INDEXING`.
_KNOWN = _FREE | {
    "Abs", "Add", "AddN", "AddV2", "All", "Any", "ArgMax", "AssignAddVariableOp",
    "AssignSubVariableOp", "AssignVariableOp", "BatchMatMulV2", "BiasAdd", "BiasAddGrad", "Bitcast",
    "BitwiseAnd", "BroadcastTo", "Cast", "ClipByValue", "ConcatOffset", "ConcatV2", "Cos",
    "DivNoNan", "Einsum", "Elu", "EluGrad", "EmptyTensorList", "Equal", "Erf", "Erfc", "Exp",
    "ExpandDims", "Fill", "FloorDiv", "FloorMod", "GatherV2", "Greater", "GreaterEqual",
    "InvertPermutation", "LeakyRelu", "LeakyReluGrad", "Less", "LessEqual", "Log", "Log1p",
    "LogSoftmax", "LogicalAnd", "LogicalNot", "LogicalOr", "MatMul", "Max", "Maximum", "Mean",
    "Min", "Minimum", "Mul", "Neg", "NotEqual", "Pack", "Pad", "Pow", "Prod", "Range",
    "ReadVariableOp", "RealDiv", "Reciprocal", "Relu", "ReluGrad", "Reshape", "ReverseV2", "Rsqrt",
    "RsqrtGrad", "Select", "SelectV2", "Selu", "SeluGrad", "Shape", "Sigmoid", "SigmoidGrad",
    "Sign", "Sin", "Size", "Slice", "Softmax", "Softplus", "SparseSoftmaxCrossEntropyWithLogits",
    "Split", "SplitV", "Sqrt", "SqrtGrad", "Square", "SquaredDifference", "Squeeze",
    "StatelessRandomGetKeyCounter", "StatelessRandomNormalV2", "StatelessRandomUniformV2",
    "StatelessWhile", "StopGradient", "StridedSlice", "StridedSliceGrad", "Sub", "Sum", "Tanh",
    "TanhGrad", "TensorListElementShape", "TensorListFromTensor", "TensorListGetItem",
    "TensorListLength", "TensorListPopBack", "TensorListPushBack", "TensorListReserve",
    "TensorListSetItem", "TensorListStack", "Tile", "Transpose", "Unpack", "UnsortedSegmentSum",
    "VariableShape", "While", "ZerosLike",
}  # fmt: skip
_INDEXING = ("GatherV2", "SparseSoftmaxCrossEntropyWithLogits", "UnsortedSegmentSum")

# By operation, the integer inputs that XLA must know when it compiles.
_SIZE_INPUTS = {
    **dict.fromkeys(["Fill", "StatelessRandomNormalV2", "StatelessRandomUniformV2"], slice(1)),
    **dict.fromkeys(
        ["BroadcastTo", "Pad", "Reshape", "Slice", "SplitV", "StridedSlice", "Tile"], slice(1, None)
    ),
    **dict.fromkeys(["EmptyTensorList", "Range", "TensorListReserve"], slice(None)),
    "StridedSliceGrad": slice(4),
    "UnsortedSegmentSum": slice(2, None),
}
_READS_ONLY_SHAPE = {"Shape", "Size", "TensorListElementShape", "TensorListLength", "VariableShape"}


def gains_from_xla(graph: Graph) -> bool:
    if not all(spec.shape.is_fully_defined() for spec in graph.signature):
        return False
    types = [operation.type for operation in graph.traced.graph.get_operations()]
    if len(types) > 2 * _MOST_OPERATIONS or not _KNOWN.issuperset(types):
        return False  # before the definition is made, which is slow for a large model
    if _has_sizes_from_data(graph):
        return False
    definition = graph.traced.graph.as_graph_def(add_shapes=True)
    outer = [node for node in definition.node if node.op not in _FREE]
    inner = [node for f in definition.library.function for node in f.node_def]
    inner = [node for node in inner if node.op not in _FREE]
    if any(node.op not in _KNOWN or node.op in _INDEXING for node in inner):
        return False
    operations = len(outer) + _LOOP_TURNS * len(inner)
    numbers = sum(map(_numbers, outer)) + _LOOP_TURNS * sum(map(_numbers, inner))
    is_compact = len(outer) + len(inner) <= _MOST_OPERATIONS
    are_many = operations >= _FEWEST_OPERATIONS
    return is_compact and are_many and numbers <= _MOST_MEAN_SIZE * operations


def _has_sizes_from_data(graph: Graph) -> bool:
    """Whether a shape or a loop's length follows from values. XLA would compile at every step."""
    from_data: set[str] = set()  # the names of tensors
    for operation in graph.traced.graph.get_operations():  # each comes after its inputs
        inputs, outputs = list(operation.inputs), operation.outputs
        sizes = inputs[_SIZE_INPUTS.get(operation.type, slice(0))]
        if operation.type in ("StatelessWhile", "While"):
            sizes = [each for each in inputs if _is_counter(each)]
            outputs = [each for each in outputs if not _is_counter(each)]
        if any(each.name in from_data for each in sizes):
            return True
        if operation.type in _READS_ONLY_SHAPE:
            continue
        if operation.type == "Placeholder" or any(each.name in from_data for each in inputs):
            from_data.update(each.name for each in outputs)
    return False


def _is_counter(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank == 0 and tensor.dtype.is_integer)


def _numbers(node: tf.compat.v1.NodeDef) -> int:
    """In all of its results. An axis of unknown length counts as 1."""
    shapes = node.attr["_output_shapes"].list.shape
    return sum(math.prod(abs(axis.size) for axis in shape.dim) for shape in shapes)


def with_index_checks(graph: Graph) -> Graph:
    """The graph under XLA. If an index is out of range, the plain graph runs, and raises."""

    @tf.function(jit_compile=True, autograph=False)
    def compiled(*inputs: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        outputs = graph.function(*inputs)
        operations = tf.compat.v1.get_default_graph().get_operations()
        checks = [_is_in_range(each) for each in operations if each.type in _INDEXING]
        return outputs, tf.reduce_all([True, *checks])

    def checked(*inputs: tf.Tensor) -> Tensors:
        outputs, are_in_range = compiled(*inputs)
        chosen = tf.cond(are_in_range, lambda: outputs, lambda: graph.traced(*inputs))
        return list(tf.nest.flatten(chosen))

    return Graph(checked, graph.signature)


def _is_in_range(operation: tf.Operation) -> tf.Tensor:
    values, indices, *rest = operation.inputs
    if operation.type == "UnsortedSegmentSum":
        length = tf.cast(rest[0], tf.int64)
    else:
        axis = rest[0] if operation.type == "GatherV2" else -1
        length = tf.shape(values, tf.int64)[axis]
    indices = tf.cast(indices, tf.int64)
    return tf.reduce_all((indices >= 0) & (indices < length))
