"""`train.recompute`: keep few activations, and recompute the rest during the backward pass.

This rewires the traced graph, so it works on any model, and dropout gets the same mask both times.
The forward pass is cut into about sqrt(n) segments (Chen et al., 2016), at points where few bytes
are live.
"""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
import tensorflow as tf

from workers.backend import tf_private

_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank"}  # these run early, so they keep no tensor alive


def recompute(loss: tf.Tensor, forward_count: int) -> None:
    """Rewire the graph that is being traced, so that its gradients use recomputed activations.

    The first `forward_count` operations are the forward pass. Operations are listed in the order of
    their creation, which is a topological order, so the rewiring can't make a cycle.
    """
    operations = loss.graph.get_operations()
    forward = _activations(loss, operations[:forward_count])
    backward = operations[forward_count:]
    forward_set = set(forward)
    position = {op: index for index, op in enumerate(operations)}
    uses = [
        (op, slot, tensor)
        for op in backward
        if op.type not in _SHAPE_ONLY
        for slot, tensor in enumerate(op.inputs)
    ]
    held = {tensor.ref() for _, _, tensor in uses}
    flowing = _gradient_flow(backward)

    # The backward pass needs the last segment first, so recomputing that one would save nothing.
    for segment in _segments(forward, held)[:-1]:
        recomputable = [op for op in segment if _can_recompute(op)]
        end = position[segment[-1]]
        dropped = {
            tensor.ref()
            for op in recomputable
            for tensor in op.outputs
            if not any(user in forward_set and position[user] > end for user in tensor.consumers())
        }
        rewired = [(op, slot, tensor) for op, slot, tensor in uses if tensor.ref() in dropped]
        if not rewired:
            continue
        # The copies must wait until the gradient reaches this segment, or they would run at once.
        first_use = position[rewired[0][0]]
        trigger = next((op for op in reversed(flowing) if position[op] < first_use), loss.op)
        wanted = [tensor for _, _, tensor in rewired]
        copies = _copy_operations(recomputable, dropped, wanted, trigger)
        for op, slot, tensor in rewired:
            tf_private.replace_input(op, slot, copies[tensor.ref()])


def _activations(loss: tf.Tensor, ops: list[tf.Operation]) -> list[tf.Operation]:
    """The operations that depend on the batch, and on which the loss depends."""
    captured = {tensor.op for tensor in loss.graph.internal_captures}
    after = {op for op in ops if op.type == "Placeholder" and op not in captured}
    for op in ops:
        if any(tensor.op in after for tensor in op.inputs):
            after.add(op)
    before = {loss.op}
    for op in reversed(ops):
        if op in before:
            before.update(tensor.op for tensor in op.inputs)
    return [op for op in ops if op in after and op in before and op.type != "Placeholder"]


def _gradient_flow(backward: list[tf.Operation]) -> list[tf.Operation]:
    """The operations that carry the gradient from layer to layer."""
    flowing = set(backward[:1])
    for op in backward:
        takes_gradient = any(t.op in flowing and t.dtype.is_floating for t in op.inputs)
        is_first_gradient = len(flowing) == 1 and op.type in ("Fill", "OnesLike")
        if takes_gradient or is_first_gradient:
            flowing.add(op)
    return [op for op in backward if op in flowing]


def _segments(forward: list[tf.Operation], held: set[object]) -> list[list[tf.Operation]]:
    """Cut the forward pass into segments that hold about equally many bytes for the gradients."""
    position = {op: index for index, op in enumerate(forward)}
    crossing = np.zeros(len(forward) + 1)  # bytes that are alive between two operations
    for op, index in position.items():
        for tensor in op.outputs:
            last = max(
                (position[user] for user in tensor.consumers() if user in position), default=index
            )
            crossing[index + 1 : last + 1] += _bytes(tensor)
    kept = np.cumsum(
        [0, *(sum(_bytes(t) for t in op.outputs if t.ref() in held) for op in forward)]
    )
    count = round(math.sqrt(kept[-1] / max(1, np.median(crossing))))
    cuts = [0, len(forward)]
    for index in range(1, count):
        near = np.flatnonzero(np.abs(kept * count / kept[-1] - index) <= 0.5)
        if near.size:
            off = np.abs(kept[near] * count / kept[-1] - index)
            # Cut where the fewest bytes are live. Among near ties, take the most even cut.
            relative_bytes = np.round(crossing[near] / max(1, crossing[near].min()), 1)
            best = np.lexsort((off, relative_bytes))[0]
            cuts.append(int(near[best]))
    return [forward[start:stop] for start, stop in pairwise(sorted(set(cuts)))]


def _copy_operations(
    segment: list[tf.Operation],
    dropped: set[object],
    wanted: list[tf.Tensor],
    trigger: tf.Operation,
) -> dict[object, tf.Tensor]:
    """Copy the operations that compute `wanted`, to run after `trigger`. Maps tensors to copies."""
    needed = {tensor.op for tensor in wanted}
    for op in reversed(segment):
        if op in needed:
            needed.update(tensor.op for tensor in op.inputs if tensor.ref() in dropped)
    copies: dict[object, tf.Tensor] = {}
    for op in filter(needed.__contains__, segment):
        inputs = [copies.get(tensor.ref(), tensor) for tensor in op.inputs]
        with op.graph.control_dependencies([trigger]):
            copy = tf_private.create_operation(
                op.graph,
                op.type,
                inputs,
                [t.dtype for t in op.outputs],
                name=f"again/{op.name}",
                attrs=op.node_def.attr,
            )
        copies |= {old.ref(): new for old, new in zip(op.outputs, copy.outputs, strict=True)}
    return copies


def _can_recompute(op: tf.Operation) -> bool:
    """Loops and branches are not recomputed: they keep their own activations."""
    calls = any(attribute.HasField("func") for attribute in op.node_def.attr.values())
    is_large = any(t.dtype.is_floating or t.dtype.is_bool for t in op.outputs)
    is_collective = op.type == "PlaceholderWithDefault"  # see `whole_batch/collectives.py`
    return is_large and not (calls or is_collective) and not tf_private.is_stateful(op)


def _bytes(tensor: tf.Tensor) -> float:
    """Estimate a tensor's size. An axis of unknown length counts as 16."""
    if tensor.shape.rank is None or not (tensor.dtype.is_floating or tensor.dtype.is_bool):
        return 0
    return float(tensor.dtype.size * math.prod(16 if n is None else n for n in tensor.shape))
