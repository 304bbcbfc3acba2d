"""TensorFlow's operations that tf2onnx lacks, or converts wrongly for negative numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

# ONNX's numbers for types.
_FLOATS = (1, 10, 11, 16)
_INT64 = 7
_BOOL = 9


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
    }
    for name, handler in handlers.items():
        tf_op(name)(type(name, (), {"version_18": classmethod(_as_handler(handler))}))


def _as_handler(rewrite: Callable[[Any, Any], None]) -> Callable[..., None]:
    return lambda _, graph, node, **options: rewrite(graph, node)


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
    indices = graph.make_node("Cast", [indices], {"to": _INT64}).output[0]
    depth = _op(graph, "CastLike", depth, indices)
    is_negative = _op(graph, "Less", indices, _like(graph, node, 0, indices))
    chosen = _op(graph, "Where", is_negative, depth, indices)
    values = graph.make_const(f"{node.name}/values", np.array([0, 1], np.float32)).output[0]
    axis = {"axis": node.get_attr_value("axis", -1)}
    ones = graph.make_node("OneHot", [chosen, depth, values], axis).output[0]
    _become(graph, node, "Where", graph.make_node("Cast", [ones], {"to": _BOOL}).output[0], on, off)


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
