"""Keeping TensorFlow from fusing a convolution with the residual sum that follows it.

With oneDNN, TensorFlow turns `x + (conv(y) + bias)` into one kernel, which keeps the addresses of
its operands in the kernel object. Shards call one graph side by side, so that kernel can give a
shard a wrong sum, or crash the process. A `Snapshot` before the sum prevents the fusion, and unlike
an `Identity`, the graph optimizer leaves it in place.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from workers.backend import tf_private

Node = Any  # a NodeDef

_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_SUMS = {"Add", "AddN", "AddV2"}
# The graph optimizer inlines these, so a sum may be on the other side of the call.
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# It removes these before it looks for what to fuse. Other idle operations go only after that.
_PRUNED = {"Identity", "IdentityN", "StopGradient"}
_NEVER_INLINED = {tf_private.NO_INLINE, "_XlaMustCompile"}  # attributes of a function


def keep_unfused(graph: tf.Graph) -> None:
    """Guard the graph's sums, and those in its loops, branches and calls.

    Call this once the gradients are in the graph, because a `Snapshot` has no gradient.
    """
    definition = graph.as_graph_def()
    for node, slot in _Nodes(definition.node).exposed_inputs():
        op = graph.get_operation_by_name(node.name)
        tf_private.replace_input(op, slot, tf.raw_ops.Snapshot(input=op.inputs[slot]))

    library = _Library(graph, definition.library.function)
    for node in definition.node if definition.library.function else ():
        for name in library.redirect(node):
            op = graph.get_operation_by_name(node.name)
            tf_private.replace_attribute(op, name, node.attr[name])


class _Nodes:
    """The nodes of one graph or function. A tensor is named as in a node's `input`."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = {node.name: node for node in nodes}

    def exposed_inputs(self) -> Iterator[tuple[Node, int]]:
        """Each node and slot through which a biased convolution may reach a sum."""
        for node in self._nodes.values():
            if node.op in _SUMS | _CALLS:
                for slot, tensor in enumerate(node.input):
                    if self.biased_convolution(tensor):
                        yield node, slot

    def biased_convolution(self, tensor: str) -> Node | None:
        """The node that adds the bias, if the tensor may turn out to be that node's result."""
        node = self._source(tensor)
        if node is None or node.op not in {"BiasAdd", *_SUMS}:
            return None
        sources = map(self._source, node.input)
        return node if any(each and each.op in _CONVOLUTIONS for each in sources) else None

    def _source(self, tensor: str) -> Node | None:
        """The node that computes the tensor. An argument and a control input have none."""
        name, *output = tensor.split(":")
        node = self._nodes.get(name)
        if node and node.op in _PRUNED:
            return self._source(node.input[int(output[-1]) if output else 0])
        return node


class _Library:
    """A graph's functions. One that needs a guard is copied, since other graphs may call it."""

    def __init__(self, graph: tf.Graph, functions: Iterable[Any]) -> None:
        self._graph = graph
        self._functions = {function.signature.name: function for function in functions}
        self._guarded_names: dict[str, str] = {}

    def redirect(self, node: Node) -> set[str]:
        """Make the node name guarded functions. Return the attributes that this changed."""
        changed = set()
        for attribute, value in node.attr.items():
            for called in [value.func] if value.HasField("func") else value.list.func:
                if (name := self._guarded_name(called.name)) != called.name:
                    called.name = name
                    changed.add(attribute)
        return changed

    def _guarded_name(self, name: str) -> str:
        if name in self._functions and name not in self._guarded_names:
            function = self._functions[name]
            if self._guard(function):
                function.signature.name += "_unfused"
                tf_private.add_function_to_graph(self._graph, function)
            self._guarded_names[name] = function.signature.name
        return self._guarded_names.get(name, name)

    def _guard(self, function: Any) -> bool:
        """Edit a `FunctionDef`. Return whether it needed that."""
        if any(key in function.attr and function.attr[key].b for key in _NEVER_INLINED):
            # A `Graph`'s function was guarded when it was traced, and XLA has kernels of its own.
            return False
        redirected = [node for node in function.node_def if self.redirect(node)]
        nodes = _Nodes(function.node_def)
        size = len(function.node_def)

        def guarded(tensor: str) -> str:
            if not (bias := nodes.biased_convolution(tensor)):
                return tensor
            name = f"unfused_{len(function.node_def)}"
            snapshot = function.node_def.add(name=name, op="Snapshot", input=[tensor])
            snapshot.attr["T"].CopyFrom(bias.attr["T"])
            return f"{name}:output:0"

        for node, slot in nodes.exposed_inputs():
            node.input[slot] = guarded(node.input[slot])
        for output in function.signature.output_arg:
            function.ret[output.name] = guarded(function.ret[output.name])
        return bool(redirected) or len(function.node_def) > size
