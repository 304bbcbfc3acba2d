"""TensorFlow's operations that tf2onnx lacks, or converts wrongly for some values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array

# ONNX's numbers for types.
_FLOATS = (1, 10, 11, 16)
_FLOAT = 1
_INT32 = 6
_INT64 = 7
_STRING = 8
_BOOL = 9
_DOUBLE = 11


@functools.cache
def register() -> None:
    """A handler for a later opset takes the place of the converter's own."""
    from tf2onnx.handler import tf_op

    handlers = {
        "Erfc": _erfc,
        "FloorMod": _floor_mod,
        "FloorDiv": _floor_div,
        "TruncateMod": _truncate_mod,
        "OneHot": _one_hot,
        "Bucketize": _bucketize,
        "Equal": _equal,
        "NotEqual": _equal,
    }
    for name, handler in handlers.items():
        tf_op.register_handler(_as_handler(handler), 18, [name], "", {})
    tf_op.register_handler(_look_up, 18, ["LookupTableFindV2"], "", {})


def _as_handler(rewrite: Callable[[Any, Any], None]) -> Callable[..., None]:
    return lambda graph, node, **options: rewrite(graph, node)


def _erfc(graph: Any, node: Any) -> None:
    """TensorFlow's GELU is made of this, which is 1 - erf(x)."""
    (x,) = node.input
    _become(graph, node, "Sub", _like(graph, node, 1, x), _op(graph, "Erf", x))


def _floor_mod(graph: Any, node: Any) -> None:
    x, y = node.input
    if graph.get_dtype(x) in _FLOATS:
        quotient = _op(graph, "Floor", _op(graph, "Div", x, y))
        _become(graph, node, "Sub", x, _op(graph, "Mul", quotient, y))
    else:
        _become(graph, node, "Mod", x, y)


def _floor_div(graph: Any, node: Any) -> None:
    """ONNX's division of integers rounds towards zero."""
    x, y = node.input
    if graph.get_dtype(x) in _FLOATS:
        _become(graph, node, "Floor", _op(graph, "Div", x, y))
    else:
        _become(graph, node, "Div", _op(graph, "Sub", x, _op(graph, "Mod", x, y)), y)


def _truncate_mod(graph: Any, node: Any) -> None:
    _become(graph, node, "Mod", *node.input)
    node.set_attr("fmod", 1)


def _one_hot(graph: Any, node: Any) -> None:
    """ONNX's own counts a negative index from the end. In TensorFlow it selects nothing."""
    indices, depth, on, off = node.input
    indices = _cast(graph, indices, _INT64)
    depth = _op(graph, "CastLike", depth, indices)
    is_negative = _op(graph, "Less", indices, _like(graph, node, 0, indices))
    chosen = _op(graph, "Where", is_negative, depth, indices)
    values = graph.make_const(f"{node.name}/values", np.array([0, 1], np.float32)).output[0]
    axis = {"axis": node.get_attr_value("axis", -1)}
    ones = graph.make_node("OneHot", [chosen, depth, values], axis).output[0]
    _become(graph, node, "Where", _cast(graph, ones, _BOOL), on, off)


def _bucketize(graph: Any, node: Any) -> None:
    """A value's bucket is the number of boundaries that it is not below, so NaN is in the last."""
    (x,) = node.input
    if graph.get_dtype(x) != _DOUBLE:  # TensorFlow compares integers as float32 too
        x = _cast(graph, x, _FLOAT)
    values = np.array(node.get_attr_value("boundaries"), np.float32)
    boundaries = graph.make_const(f"{node.name}/boundaries", values).output[0]
    last_axis = graph.make_const(f"{node.name}/axis", np.array([-1], np.int64)).output[0]
    column = _op(graph, "Unsqueeze", x, last_axis)
    is_below = _op(graph, "Less", column, _op(graph, "CastLike", boundaries, x))
    _become(graph, node, "ReduceSum", _cast(graph, _op(graph, "Not", is_below), _INT32), last_axis)
    node.set_attr("keepdims", 0)


def _look_up(graph: Any, node: Any, initialized_tables: Any, **options: Any) -> None:
    """The converter's own handler takes no table from integers to integers."""
    table, _, default = node.inputs
    while table.type == "Identity":
        table = table.inputs[0]
    keys, values = initialized_tables[table.get_attr_value("shared_name")]
    found = _mapped(graph, node.input[1], keys, values, default.get_tensor_value())
    _become(graph, node, "Identity", found)
    graph.copy_shape(found, node.output[0])  # the handler of a multi-hot encoding needs its rank


def _equal(graph: Any, node: Any) -> None:
    """Opset 18 can't compare text, and the converter would parse it as numbers."""
    from tf2onnx.onnx_opset.logical import Equal

    if graph.get_dtype(node.input[0]) != _STRING:
        Equal.version_11(graph, node)
        return
    word_side = 0 if node.inputs[0].is_const() else 1
    word, text = node.inputs[word_side], node.input[1 - word_side]
    if not word.is_const() or word.get_tensor_value(as_list=False).ndim:
        raise ValueError("text can only be compared with one constant word")
    matches = _mapped(graph, text, np.array([word.get_tensor_value()], object), np.array([1]), 0)
    _become(
        graph, node, "Identity" if node.type == "Equal" else "Not", _cast(graph, matches, _BOOL)
    )


def _mapped(graph: Any, tensor: str, keys: Array, values: Array, default: Any) -> str:
    """Each element's value in a table, whose keys and values are text or int64."""
    key_kind, value_kind = (
        "string" if each.dtype == object else "int64" for each in (keys, values)
    )
    table = {
        f"keys_{key_kind}s": keys.tolist(),
        f"values_{value_kind}s": values.tolist(),
        f"default_{value_kind}": default,
    }
    encoder = graph.make_node(
        "LabelEncoder",
        [tensor],
        table,
        domain="ai.onnx.ml",
        shapes=[graph.get_shape(tensor)],
        dtypes=[_STRING if value_kind == "string" else _INT64],
    )
    return str(encoder.output[0])


def _cast(graph: Any, tensor: str, dtype: int) -> Any:
    return graph.make_node("Cast", [tensor], {"to": dtype}).output[0]


def _op(graph: Any, kind: str, *inputs: str) -> Any:
    return graph.make_node(kind, list(inputs)).output[0]


def _like(graph: Any, node: Any, number: int, tensor: str) -> Any:
    """That number, with the type of that tensor."""
    constant = graph.make_const(f"{node.name}/constant", np.array(number, np.float32))
    return _op(graph, "CastLike", constant.output[0], tensor)


def _become(graph: Any, node: Any, kind: str, *inputs: str) -> None:
    node.type = kind
    node.attr.clear()
    graph.replace_inputs(node, list(inputs))
