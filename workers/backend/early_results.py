"""Rewriting a function whose first output joins many parts, so that it hands each over early."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import tensorflow as tf

from workers.backend import tf_private

_HEAVY = re.compile(r"MatMul|Einsum|Conv|While")
_CALL_ID = "orch_call_id"
_numbers = count()


@dataclass(frozen=True)
class EarlyResults:
    name: str  # of the new function, which the runtime now has
    keeps_alive: Any  # TensorFlow holds a Python function only as long as a graph that calls it


def with_early_results(definition: Any, receive: Callable[..., None]) -> EarlyResults | None:
    """Copy a `FunctionDef`, unless its first output is not a concatenation, as under XLA.

    The copy takes an id as its last argument. It calls `receive(call_id, index, part)` for each
    part, and its first output is only the first part.
    """
    copy = tf_private.parse_function(definition.SerializeToString())
    nodes = {node.name: node for node in copy.node_def}
    output = nodes[_producer(copy.ret[copy.signature.output_arg[0].name])]
    joined = nodes.get(_producer(output.input[0]))
    if output.op != "Identity" or joined is None or joined.op != "ConcatV2":
        return None
    parts = joined.input[: joined.attr["N"].i]
    output.input[0] = parts[0]

    template = _python_call(receive, tf.as_dtype(joined.attr["T"].type))
    constant, call = (_only(template, kind) for kind in ("Const", "PyFunc"))
    next_heavy = _next_heavy_nodes(copy)
    for index, part in enumerate(parts):
        number, handing = copy.node_def.add(), copy.node_def.add()
        number.CopyFrom(constant)
        number.name = f"orch_index_{index}"
        number.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(index, tf.int64))
        handing.CopyFrom(call)
        handing.name = f"orch_part_{index}"
        handing.input[:] = [_CALL_ID, f"{number.name}:output:0", part]
        copy.signature.control_output.append(handing.name)
        copy.control_ret[handing.name] = handing.name
        # Left to itself, the executor may go through every layer before it computes any gradient
        # of a weight. In the forward pass, such an edge would stop a fusion, and so change bits.
        for later in next_heavy.get(_producer(part), []):
            if "gradient" in later.name:
                later.input.append(f"^{handing.name}")

    copy.signature.name += f"_early_{next(_numbers)}"
    copy.signature.is_stateful = True
    copy.signature.input_arg.add(name=_CALL_ID, type=tf.int64.as_datatype_enum)
    tf_private.add_function(copy.SerializeToString())
    return EarlyResults(copy.signature.name, template)


def _next_heavy_nodes(definition: Any) -> dict[str, list[Any]]:
    """For each node, the two heavy nodes after all those that it needs: a layer's backward pass.

    A definition lists its nodes in the order in which they were made.
    """
    heavy: list[Any] = []
    needed: dict[str, int] = {}  # how many of the heavy nodes precede or include its ancestors
    for node in definition.node_def:
        if _HEAVY.search(node.op):
            heavy.append(node)
            needed[node.name] = len(heavy)
        else:
            needed[node.name] = max((needed.get(_producer(i), 0) for i in node.input), default=0)
    return {name: heavy[before : before + 2] for name, before in needed.items()}


def _python_call(receive: Callable[..., None], dtype: tf.DType) -> Any:
    """A traced function that calls `receive`. Its nodes are the templates of the new ones."""

    def call(call_id: tf.Tensor, part: tf.Tensor) -> None:
        tf.numpy_function(receive, [call_id, tf.constant(0, tf.int64), part], [])

    signature = tf.TensorSpec(None, tf.int64), tf.TensorSpec(None, dtype)
    return tf.function(call, autograph=False).get_concrete_function(*signature)


def _only(function: Any, kind: str) -> Any:
    (node,) = (each for each in function.function_def.node_def if each.op == kind)
    return node


def _producer(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]
