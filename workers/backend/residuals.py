"""Keeping TensorFlow from fusing a convolution with the residual sum that follows it.

With oneDNN, TensorFlow turns `x + (conv(y) + bias)` into one kernel that is not thread-safe. Shards
call one graph side by side, so that kernel can give a shard a wrong sum, or crash the process.
"""

from __future__ import annotations

import tensorflow as tf

from workers.backend import tf_private

_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_SUMS = {"Add", "AddN", "AddV2"}


def keep_unfused(graph: tf.Graph) -> None:
    """Put a `Snapshot` before each such sum. Call this once the gradients are in the graph."""
    for op in graph.get_operations():
        for slot, tensor in enumerate(op.inputs if op.type in _SUMS else ()):
            if _is_biased_convolution(tensor.op):
                tf_private.replace_input(op, slot, tf.raw_ops.Snapshot(input=tensor))


def _is_biased_convolution(op: tf.Operation) -> bool:
    adds = op.type == "BiasAdd" or op.type in _SUMS
    return adds and any(tensor.op.type in _CONVOLUTIONS for tensor in op.inputs)
