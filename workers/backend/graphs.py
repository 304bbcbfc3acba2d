"""A function that is traced once, and then called with little overhead."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from workers.backend import residuals, tf_private
from workers.backend.memory import ALIGNMENT, aligned

Tensors = list[tf.Tensor]
Shape = tuple[int | None, ...]

_RANDOM = re.compile(r"Random|Stateful\w*(Normal|Uniform)|TruncatedNormal|Multinomial|RngRead")
_EFFECT = re.compile(r"PyFunc|Print|Summary")
_WRITE = re.compile(r"Assign\w*VariableOp|ResourceScatter")


class Graph:
    """A function of flat tensors, traced for one signature."""

    def __init__(
        self,
        function: Callable[..., Tensors],
        signature: list[tf.TensorSpec],
        orders_effects: bool = True,
    ) -> None:
        # If another graph calls this one, the two are not merged, so each keeps its own bits.
        attributes = {tf_private.NO_INLINE: True}
        if not orders_effects:
            attributes[tf_private.NO_AUTOMATIC_ORDER] = True

        def thread_safe(*inputs: tf.Tensor) -> Tensors:
            outputs = function(*inputs)
            residuals.keep_unfused(tf.compat.v1.get_default_graph())
            return outputs

        # The graph takes this name, which also decides how TensorFlow words an error inside it.
        thread_safe.__name__ = getattr(function, "__name__", "function")
        apart = tf.function(thread_safe, autograph=False, experimental_attributes=attributes)
        self.traced = apart.get_concrete_function(*signature)
        self.captured: Tensors = self.traced.captured_inputs
        self.function = function
        self.signature = signature
        self.variables: list[tf.Variable] = list(self.traced.variables)  # in the order of use

    def __call__(self, *arrays: Any) -> Tensors:
        tensors = [to_tensor(array) for array in arrays]
        return list(tf_private.call_flat(self.traced, tensors, self.captured))

    def caveats(self) -> list[str]:
        """Reasons why the graph is not reproducible: unseeded draws, and writes to variables."""
        definition = self.traced.graph.as_graph_def()
        caveats = random_caveats(definition)
        if write := next(filter(_WRITE.search, _op_types(definition)), None):
            caveats.append(f"the model writes to a tf.Variable ({write}). Make it with add_weight.")
        return caveats


class CalledGraph(Graph):
    """The same graph, run as a call from another one.

    TensorFlow optimizes a function a little differently when a graph calls it than when Python
    does, and that changes its rounding. This one has the bits that it has inside a `StepLoop`.
    """

    def __init__(self, graph: Graph) -> None:
        vars(self).update(vars(graph))
        self._call = caller_of(graph.traced, graph.signature)

    def __call__(self, *arrays: Any) -> Tensors:
        return self._call(*arrays)

    def definition(self) -> Any:
        """Its `FunctionDef`, or None if running it once more would be noticed."""
        is_pure = is_repeatable(self.traced.graph.as_graph_def()) and not self.caveats()
        return self.traced.function_def if is_pure else None


def caller_of(
    call: Callable[..., Tensors], signature: list[tf.TensorSpec], orders_effects: bool = True
) -> Callable[..., Tensors]:
    """Trace a graph that only makes that call. See `CalledGraph`."""
    caller = Graph(lambda *inputs: call(*inputs), signature, orders_effects)

    def run(*arrays: Any) -> Tensors:
        tensors = [to_tensor(array) for array in arrays]
        with tf_private.without_graph_optimizer():
            return caller(*tensors)

    return run


def is_repeatable(definition: tf.compat.v1.GraphDef) -> bool:
    """Can the graph run once more unnoticed? It must not print, call Python or use `tf.random`."""
    return not any(_EFFECT.search(each) or _RANDOM.search(each) for each in _op_types(definition))


def nodes_of(definition: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    """A graph's nodes, with those in its branches and loops."""
    inner = (node for function in definition.library.function for node in function.node_def)
    return [*definition.node, *inner]


def random_caveats(definition: tf.compat.v1.GraphDef) -> list[str]:
    draw = next(filter(_RANDOM.search, _op_types(definition)), None)
    return [f"the model draws from tf.random ({draw}). Use keras.random instead."] if draw else []


def _op_types(definition: tf.compat.v1.GraphDef) -> list[str]:
    return sorted({each.op for each in nodes_of(definition) if not each.op.startswith("Stateless")})


def spec_of(array: Any, shape: Shape) -> tf.TensorSpec:
    return tf.TensorSpec(shape, tf.string if array.dtype == np.object_ else array.dtype)


def relaxed_shape(shape: Shape, usual: Shape) -> Shape:
    """The shape, with None for the batch axis and for each axis that differs from `usual`."""
    if len(shape) != len(usual):
        return (None, *shape[1:])
    return (None, *(a if a == b else None for a, b in zip(shape[1:], usual[1:], strict=True)))


def tensor_view(array: Any) -> tf.Tensor:
    """A tensor that shares an aligned array's memory. The array must not change afterwards."""
    if not _is_numeric_array(array) or array.ctypes.data % ALIGNMENT or not array.flags.carray:
        return tf.convert_to_tensor(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def to_tensor(value: Any) -> tf.Tensor:
    """Copy into aligned memory, which costs far less than the op that `convert_to_tensor` runs."""
    if _is_numeric_array(value):
        copy = aligned(value)
        copy[...] = value
        return tensor_view(copy)
    return tf.convert_to_tensor(value)


def _is_numeric_array(value: Any) -> bool:
    return (
        type(value) is np.ndarray
        and value.dtype.kind in "fiu"
        and value.dtype.isnative
        and value.size > 0
    )
