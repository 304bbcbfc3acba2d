"""The operations by which a shard's graph reaches the other shards' tensors.

A collective is traced as an identity with a special name, which is what it is for a batch of one
shard. `segments.py` finds it by that name. None of these functions has a gradient of its own.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, cast

import tensorflow as tf

from workers.whole_batch.plan import Unsplittable

Kind = Literal["sum", "gather"]

_OPERATION = "PlaceholderWithDefault"  # an identity whose result may have another shape
_NAME = re.compile(r"orch_collective_(sum|gather)")
_NESTED = "the shards would have to exchange tensors inside a graph's loop or branch"


@dataclass(frozen=True)
class ShardPosition:
    """Where a shard lies in its batch, in the graph that is being traced."""

    start: tf.Tensor  # the index of its first row
    rows: tf.Tensor
    step_rows: tf.Tensor
    static_rows: int | None
    static_step_rows: int | None

    @property
    def share(self) -> tf.Tensor:
        return self.rows / self.step_rows

    def can_divide(self, length: int | None) -> bool:
        """Does an axis of that static length follow the batch? If not, a shard may get no part."""
        if self.static_step_rows is None:
            return length is None
        return bool(length and length % self.static_step_rows == 0)

    def own_rows(self, whole: tf.Tensor) -> tf.Tensor:
        """This shard's part of a tensor's first axis, whose length need not be the batch's."""
        length = tf.shape(whole, tf.int64)[0]
        start = length * self.start // self.step_rows
        stop = length * (self.start + self.rows) // self.step_rows
        return tf.ensure_shape(whole[start:stop], [self._own_length(whole), *whole.shape[1:]])

    def gather(self, part: tf.Tensor, length: int | None = None) -> tf.Tensor:
        """The shards' parts, joined along the first axis. `length` is the result's, if known."""
        whole = self._collective("gather", part, [None, *part.shape[1:]])
        whole.set_shape([length, *part.shape[1:]])
        return whole

    def sum(self, part: tf.Tensor) -> tf.Tensor:
        if not part.shape.is_fully_defined():  # a worker with no rows could not add its zeros
            return tf.reduce_sum(self.gather(part[None]), 0)
        flat = tf.reshape(part, [-1])
        return tf.reshape(self._collective("sum", flat, flat.shape), part.shape)

    def _own_length(self, whole: tf.Tensor) -> int | None:
        length: int | None = whole.shape[0]
        if not (length and self.static_rows and self.static_step_rows):
            return None
        per_row, rest = divmod(length, self.static_step_rows)
        return None if rest else per_row * self.static_rows

    def is_current_graph(self) -> bool:
        """False inside a branch or a loop, each of which is traced as a graph of its own."""
        return tf.compat.v1.get_default_graph() is self.start.graph

    def _collective(self, kind: Kind, part: tf.Tensor, shape: list[int | None]) -> tf.Tensor:
        if not self.is_current_graph():
            raise Unsplittable(_NESTED)
        return tf.raw_ops.PlaceholderWithDefault(
            input=part, shape=shape, name=f"orch_collective_{kind}"
        )


def collective_kind(operation: tf.Operation) -> Kind | None:
    found = _NAME.search(operation.name) if operation.type == _OPERATION else None
    return cast(Kind, found[1]) if found else None


def refuse_nested_collectives(graph: tf.Graph) -> None:
    """`tf.vectorized_map` copies operations into a loop, where a collective is an identity."""
    functions = graph.as_graph_def().library.function
    nodes = (node for function in functions for node in function.node_def)
    if any(node.op == _OPERATION and _NAME.search(node.name) for node in nodes):
        raise Unsplittable(_NESTED)
